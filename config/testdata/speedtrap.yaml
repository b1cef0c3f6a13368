# SPEEDTRAP_REDIS overrides this, and is the place for a password.
redis: redis://localhost:6379

traps:
  github:
    limits:
      - 5,000 / hour
      - 100 at once
    mode: queue
    max_wait: 2 min
    proxy:
      upstream: https://api.github.com
      listen: 127.0.0.1:8080

  llm:
    limits:
      - 500/min
      - 90k tokens/min
    units:
      tokens: 1000 # what a call uses unless it says otherwise
    when_store_down: local_share 4

  search:
    limits:
      - 30 per 2s
      - 200/s shared
      - quota
    cost: 2
    plans:
      pro: [100/s burst 200, 100000/day aligned UTC]
