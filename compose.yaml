# docker compose up -d, then read the token in: docker compose logs evalsvc
services:
  evalsvc:
    image: evalsvc:${FLAVOUR:-cuda}
    build:
      context: .
      args:
        FLAVOUR: ${FLAVOUR:-cuda}
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      # Passed on as it is. Some tools would take an unexpanded default for the token itself.
      - EVALSVC_TOKEN
    ports:
      # Only this machine can reach it, unless EVALSVC_BIND says otherwise.
      - ${EVALSVC_BIND:-127.0.0.1}:8000:8000
    volumes:
      - data:/data
    # gpus: all
    init: true
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import urllib.request as web; web.urlopen("http://127.0.0.1:8000/health", timeout=4)
      interval: 15s
      timeout: 5s
      start_period: 30s

volumes:
  data:
