# Open WebUI, earlyfill and Ollama. README.md has the commands.
services:
  ollama:
    image: ollama/ollama:0.24.0
    environment:
      OLLAMA_CONTEXT_LENGTH: "16384" # Open WebUI's built-in tools alone take half of it
    volumes:
      - ollama:/root/.ollama

  earlyfill:
    build: ../..
    command:
      - serve
      - --backend=ollama
      - --backend-url=http://ollama:11434
      - --allow-origin=http://127.0.0.1:8080
      - --allow-host=earlyfill
    environment:
      EARLYFILL_API_KEY: ${EARLYFILL_API_KEY:?Set it to a long random string}
    ports:
      - 127.0.0.1:8000:8000 # the browser loads the tag from here
    read_only: true
    stop_grace_period: 30s
    depends_on: [ollama]

  open-webui:
    image: ghcr.io/open-webui/open-webui:v0.12.4
    environment:
      ENABLE_OPENAI_API: "false"
      OLLAMA_BASE_URL: http://earlyfill:8000
      OLLAMA_API_CONFIGS: '{"0": {"key": "${EARLYFILL_API_KEY}"}}'
      RAG_OLLAMA_API_KEY: ${EARLYFILL_API_KEY}
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - open-webui:/app/backend/data
      - ./loader.js:/app/build/static/loader.js:ro
    depends_on: [earlyfill]

volumes:
  ollama:
  open-webui:
