# An API behind Tidegate. Change the three addresses, and put in the project's id and the secret
# key. Run Tidegate with this proxy's address in TIDEGATE_TRUSTED_PROXIES.
static_resources:
  listeners:
    - address:
        socket_address: { address: 0.0.0.0, port_value: 8080 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: api
                # Behind a load balancer, also set xff_num_trusted_hops.
                use_remote_address: true
                # CGI-style servers read _ as -, so X_Tenant_Id would pass for X-Tenant-Id.
                common_http_protocol_options: { headers_with_underscores_action: DROP_HEADER }
                upgrade_configs: [{ upgrade_type: websocket }]
                route_config:
                  request_headers_to_remove: [x-tidegate-client]
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      routes: [{ match: { prefix: / }, route: { cluster: api } }]
                http_filters:
                  # ext_authz leaves a header alone if the answer has none, so a client's own go
                  # first. A partner's X-Client-Id is set aside, for Tidegate to verify.
                  - name: envoy.filters.http.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - remove: x-tidegate-client
                          - append:
                              header: { key: x-tidegate-client, value: "%REQ(x-client-id)%" }
                          - remove: x-client-id
                          - remove: x-tenant-id
                          - remove: x-key-id
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      # Keys can't be verified without Tidegate, so nothing passes.
                      status_on_error: { code: ServiceUnavailable }
                      # Envoy adds Authorization. Any X-Forwarded-… here would be the client's own.
                      allowed_headers:
                        patterns:
                          - exact: x-api-key
                          - exact: content-type
                          - exact: origin
                          - exact: access-control-request-method
                      http_service:
                        server_uri: { uri: tidegate, cluster: tidegate, timeout: 10s }
                        path_prefix: /v1/forward-auth/YOUR_PROJECT_ID
                        authorization_request:
                          headers_to_add:
                            - { key: x-tidegate-secret, value: YOUR_SECRET_KEY }
                            - { key: x-client-id, value: "%REQ(x-tidegate-client)%" }
                            - key: x-forwarded-for
                              value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"
                            # Without this line, JSON bodies have no 5 MB cap.
                            - { key: x-forwarded-content-length, value: "%REQ(content-length)%" }
                        authorization_response:
                          allowed_upstream_headers:
                            patterns:
                              - exact: x-tenant-id
                              - exact: x-key-id
                              - exact: x-client-id
                          allowed_client_headers_on_success:
                            patterns:
                              - contains: ratelimit
                              - exact: access-control-expose-headers
                          allowed_client_headers:
                            patterns:
                              - contains: ratelimit
                              - exact: access-control-expose-headers
                              - exact: content-type
                              - exact: retry-after
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: tidegate
      connect_timeout: 2s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http_protocol_options: {} }
          # Tidegate closes a connection after 75 s, and a check that met that would be a 503.
          common_http_protocol_options: { idle_timeout: 60s }
      load_assignment:
        cluster_name: tidegate
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 8470 }
    - name: api
      load_assignment:
        cluster_name: api
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 3000 }
