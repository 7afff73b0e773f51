# Runs one command with bash builtins alone. The caller sets lemans_token, lemans_secret, lemans_mark and
# lemans_command, and defines lemans_prepare, lemans_kill_marked and lemans_count_kills.
# Reports travel in the output, so that each arrives after all that came before it.

lemans_report() {
    lemans_count_kills
    printf '%s%4s%5s' "$lemans_token" "$1" "$lemans_kills"
}

# Started before the command, so that it can act even when no further process can be made.
lemans_watch() {
    trap '' HUP TERM USR1 USR2 PIPE
    LC_ALL=C
    exec 3</proc/self/fd/1
    read -r
    if [[ $REPLY == kill ]]; then
        lemans_kill_marked "$lemans_mark"
        lemans_report dead
        read -r
    fi
    # The engine stops reading now. Without a reader, background processes would block or get SIGPIPE.
    exec <&3 >/dev/null 2>&1
    while read -rN 65536; do :; done
}

# Whether the container has only process 1, this shell and the watcher $1.
lemans_is_alone() {
    local before after processes
    read -r _ _ _ _ before </proc/loadavg
    processes=(/proc/[0-9]*)
    # A process born during the look may have been missed.
    read -r _ _ _ _ after </proc/loadavg
    [[ ${#processes[@]} == 3 && -d /proc/$1 && $before && $before == "$after" ]]
} 2>/dev/null

# Reports the status $2, and becomes the shell of the next command. Any other input ends it.
lemans_stay() {
    local secret size
    kill -9 "$1"
    wait "$1"
    lemans_report "+$2"
    read -r secret size && [[ $secret == "$lemans_secret" ]] || exit 0
    exec bash -pc "$BASH_EXECUTION_STRING" bash "$size"
}

# With an argument, the shell may stay.
lemans_run() {
    unset LEMANS_INIT
    trap : HUP INT QUIT TERM USR1 USR2
    lemans_report go
    lemans_watch <&0 &
    printf %s "$lemans_command" | {
        exec 2>&1
        ulimit -x "$lemans_mark" && lemans_prepare &&
            exec -a bash "$BASH" -c 'eval -- "$(</dev/stdin)" </dev/null'
    }
    local status=$?
    if [[ $1 ]] && lemans_is_alone $!; then lemans_stay $! $status; fi
    lemans_report $status
    # The engine cuts the output short soon after this shell exits.
    exec >/dev/null 2>&1
    wait
}
