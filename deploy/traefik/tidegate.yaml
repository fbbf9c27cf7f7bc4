# Traefik's dynamic configuration. Give the middleware `tidegate` to each router that it guards.
http:
  routers:
    api:
      rule: PathPrefix(`/`)
      middlewares: [tidegate]
      service: api

  services:
    api:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000

  middlewares:
    tidegate:
      chain:
        middlewares: [tidegate-before, tidegate-check, tidegate-after]

    # forwardAuth can't add a header of its own, so the secret key rides on the request for a while.
    # An empty value removes a header.
    tidegate-before:
      headers:
        customRequestHeaders:
          X-Tidegate-Secret: '{{ env "TIDEGATE_SECRET_KEY" }}'
          X-Tidegate-Refusal: ""
          X-Forwarded-Content-Length: ""
          X-Original-Method: ""
          X-Original-Uri: ""
          X-Original-Url: ""

    tidegate-check:
      forwardAuth:
        address: 'http://127.0.0.1:8470/v1/forward-auth/{{ env "TIDEGATE_PROJECT_ID" }}'
        trustForwardHeader: false
        maxResponseBodySize: 65536
        # These replace whatever the client sent, or remove it if the answer has none.
        authResponseHeaders: [X-Tenant-Id, X-Key-Id, X-Client-Id]

    tidegate-after:
      headers:
        customRequestHeaders:
          X-Tidegate-Secret: ""
          # CGI-style servers read _ as -.
          X-Tenant_Id: ""
          X_Tenant-Id: ""
          X_Tenant_Id: ""
          X-Key_Id: ""
          X_Key-Id: ""
          X_Key_Id: ""
          X-Client_Id: ""
          X_Client-Id: ""
          X_Client_Id: ""
