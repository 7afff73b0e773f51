# The sandbox's end of a connection to an MCP server. It calls the harness on the port $1, and gives the password $2.

call_harness() {
    exec 3<>"/dev/tcp/127.0.0.1/$1" && printf %s "$2" >&3
}

# Then: a file for the server's complaints, and its command. It gets pipes, as from any other client.
serve_stdio() {
    local log=$3
    type -P -- "$4" >/dev/null || { echo "$4: command not found"; return 1; }
    mkdir -p -- "${log%/*}" && call_harness "$1" "$2" || return
    shift 3
    {
        exec 4< <(exec cat <&3)
        feeder=$!
        "$@" <&4 2>"$log" 3>&- 4<&- | cat >&3
        kill "$feeder"
    } </dev/null &>/dev/null &
}

# Then: the server's host and port, and the proxy to try if there is no direct way.
join_port() {
    local host=$3 port=$4 proxy=${5#*://} status line
    if ! exec 4<>"/dev/tcp/$host/$port"; then
        [[ $proxy ]] || return
        proxy=${proxy%/}
        [[ $host != *:* ]] || host=[$host]
        exec 4<>"/dev/tcp/${proxy%:*}/${proxy##*:}" || return
        printf 'CONNECT %s HTTP/1.1\r\nHost: %s\r\n\r\n' "$host:$port" "$host:$port" >&4
        read -r status <&4
        [[ $status == *' 200'* ]] || { echo "the proxy said: $status"; return 1; }
        while read -r line <&4 && [[ $line != $'\r' ]]; do :; done
    fi
    call_harness "$1" "$2" || return
    {
        cat <&3 >&4 &
        cat <&4 >&3 &
        wait -n
        kill $(jobs -p)
    } </dev/null &>/dev/null &
}
