#!/bin/sh
# Write a random Redis password and API key to ./.env, where docker compose looks for them.
set -eu

if grep -qsE '^(REDIS_PASSWORD|KERNELMILL_API_KEYS)=' .env; then
    echo ".env has secrets already; delete their lines to make new ones" >&2
    exit 1
fi

secret() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

touch .env
chmod 600 .env
printf '\nREDIS_PASSWORD=%s\nKERNELMILL_API_KEYS=%s\n' "$(secret)" "$(secret)" >> .env
echo "Wrote .env. Your API key is its KERNELMILL_API_KEYS."
