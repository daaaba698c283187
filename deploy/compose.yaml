# Run ./make-secrets once, then:
#   NETWORK_DIR=/path/to/folder NETWORK=network.yaml docker compose up --build -d
services:
  mosquitto:
    image: eclipse-mosquitto:2.0
    restart: unless-stopped
    command:
      - sh
      - -ec
      - |
        mkdir -p /mosquitto/secrets
        /mosquitto/config/hash-passwords /run/secrets /mosquitto/secrets/passwords
        /mosquitto/config/write-acl /run/secrets /mosquitto/secrets/acl
        chown mosquitto:mosquitto /mosquitto/secrets/passwords /mosquitto/secrets/acl
        exec mosquitto -c /mosquitto/config/mosquitto.conf
    ports: ["127.0.0.1:1883:1883"]
    secrets: [router, probe, subscriber, operator]
    volumes:
      - ./mosquitto:/mosquitto/config:ro
      - ./secrets/agents:/run/secrets/agents:ro
      - mosquitto:/mosquitto/data

  router:
    build: {context: .., dockerfile: deploy/Dockerfile}
    restart: unless-stopped
    command:
      - run
      - /etc/router/${NETWORK:-first.yaml}
      - --broker=mqtt://mosquitto
      - --username=router
      - --password-file=/run/secrets/router
      - --listen=0.0.0.0:9477
      - --state-dir=/var/lib/router/state
    depends_on: [mosquitto]
    ports: ["127.0.0.1:9477:9477"]
    secrets: [router]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      # The folder: a mounted file would stay the old one after an editor replaced it.
      - ${NETWORK_DIR:-../topologies}:/etc/router:ro
      - router:/var/lib/router

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/router.json
    ports: ["127.0.0.1:3000:3000"]
    secrets: [grafana]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  router: {file: secrets/router}
  probe: {file: secrets/probe}
  subscriber: {file: secrets/subscriber}
  operator: {file: secrets/operator}
  grafana: {file: secrets/grafana}

volumes:
  mosquitto:
  router:
  prometheus:
  grafana:
