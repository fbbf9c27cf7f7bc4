# An API behind Tidegate. Run `traefik --configFile traefik.yaml` in this folder, with
# TIDEGATE_PROJECT_ID and TIDEGATE_SECRET_KEY in its environment.
# Run Tidegate with this proxy's address in TIDEGATE_TRUSTED_PROXIES.
global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  web:
    address: ":8080"

providers:
  file:
    filename: tidegate.yaml
