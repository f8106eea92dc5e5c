# shellcheck shell=bash
# Sourced by the scripts that test a real server.

# serve BINARY MODEL [FLAG...]: starts a server on a free loopback port, waits until it is ready, and exports its
# address as TAILRACE_URL. It is stopped when the script ends, and its log is shown if the script failed.
serve() {
    server_log=$(mktemp)
    "$1" serve --model "$2" --host 127.0.0.1 --port 0 --log-level info --log-format text "${@:3}" >"$server_log" 2>&1 &
    server_pid=$!
    trap stop_server EXIT
    while kill -0 "$server_pid" 2>/dev/null; do
        TAILRACE_URL=$(sed -n 's/.*listening on \(http:[^ ]*\).*/\1/p' "$server_log")
        if [ -n "$TAILRACE_URL" ] && curl --silent --fail --noproxy '*' --output /dev/null "$TAILRACE_URL/health"; then
            export TAILRACE_URL
            return
        fi
        sleep 0.3
    done
    echo "the server did not start" >&2
    return 1
}

stop_server() {
    local status=$?
    kill "$server_pid" 2>/dev/null && wait "$server_pid" || true
    [ "$status" -eq 0 ] || tail -n 40 "$server_log" >&2
    rm -f "$server_log"
}

ask_for_paris() {
    curl --silent --fail --noproxy '*' "$TAILRACE_URL/v1/chat/completions" \
        --data '{"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 16}' |
        grep Paris
}

# stage_node FROM TO: copies a folder's package.json and scripts, and installs its packages beside the copies.
stage_node() {
    mkdir -p "$2"
    rm -f "$2"/*.mjs
    cp "$1"/package.json "$1"/*.mjs "$2"
    (cd "$2" && npm install --loglevel error --no-package-lock --no-audit --no-fund --ignore-scripts)
}
