# Runs one command with bash builtins alone. The caller sets lemans_token, lemans_mark and lemans_command,
# and defines lemans_prepare. Reports travel in the output, so that each arrives after all that came before it.

lemans_report() { printf '%s%4s' "$lemans_token" "$1"; }

# A command's processes inherit a hard limit on file locks, which Linux ignores and none of them can raise.
lemans_kill_marked() {
    local process text fields found=1
    while [[ $found ]]; do
        found=
        kill -STOP -1
        for process in /proc/[0-9]*; do
            text=
            IFS= read -rN 4096 text <"$process/limits"
            [[ $text == *" $1 "*locks* ]] || continue
            IFS= read -rN 4096 text <"$process/stat"
            fields=(${text##*) })
            # A zombie that still has threads is running.
            [[ ${fields[0]} == [ZX] && ${fields[17]} -le 1 ]] && continue
            kill -KILL "${process#/proc/}" && found=1
        done
    done
    kill -CONT -1
} 2>/dev/null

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
    lemans_report $?
    # The engine cuts the output short soon after this shell exits.
    exec >/dev/null 2>&1
    wait
}
