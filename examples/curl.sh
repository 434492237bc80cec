#!/bin/sh
# Compile a kernel, fetch its cubin, and run the same op, with nothing but curl.
set -eu
url=${KERNELMILL_URL:-http://127.0.0.1:8000}

mill() {
    path=$1
    shift
    curl -sS --fail-with-body -H "Authorization: Bearer ${KERNELMILL_API_KEY:-}" "$url$path" "$@"
}

mill /v1/compile -o plan.json -d '{"op": "Maximum", "dtype": "uint32", "shape": [1024, 512], "target": "sm_90"}'
cubin=$(sed 's/.*"cubin":"\([^"]*\)".*/\1/' plan.json)
mill "$cubin" -o maximum.cubin
echo "maximum.cubin is the kernel, and plan.json says how to launch it"

mill /v1/execute -d '{"op": "Maximum", "dtype": "uint32", "inputs": [{"data": [[1, 4294967295], [7, 0]]}, {"data": [5, 2]}]}'
echo
