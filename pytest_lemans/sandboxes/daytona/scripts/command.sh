# Runs a command at most once, however often it is asked for, and apart from the request that asked.
# The caller sets lemans_files, the path that all of this command's files start with, lemans_mark and lemans_half.
# lemans_load must set lemans_centiseconds and lemans_command, and define lemans_prepare.

lemans_clock() {
    read -r lemans_now _ </proc/uptime
    lemans_now=$((10#${lemans_now/./}))
}

# Nothing ever arrives on descriptor 3. Unlike sleep, this starts no process.
lemans_pause() {
    local seconds
    printf -v seconds '0.%03d' $(($1 < 100 ? $1 + 2 : 100))
    read -rt "$seconds" -u 3
}

# One read takes all that the pipe holds.
lemans_collect() { read -t 0 -u 5 && dd bs=1048576 count=1 <&5 >>"$lemans_files.output"; }

lemans_trim() {
    local output=$lemans_files.output size
    size=$(wc -c <"$output")
    ((size > 2 * lemans_half)) || return 0
    { head -c "$lemans_half" "$output" && tail -c "$lemans_half" "$output"; } >"$output.new" &&
        mv -f "$output.new" "$output" && ((lemans_omitted += size - 2 * lemans_half))
}

# The command's parent, so that a command which kills all but its ancestors still gets a result.
lemans_supervise() {
    trap : HUP INT QUIT TERM USR1 USR2
    set -C
    echo "$BASHPID" >"$lemans_files.claim" || return
    set +C
    lemans_load || return
    printf %s "$lemans_command" >"$lemans_files.command" && : >"$lemans_files.output" || return
    exec 4<> <(:)
    exec 5</proc/self/fd/4 6>/proc/self/fd/4 4>&-
    local began child status= idle=0 reads=0 lemans_omitted=0
    lemans_clock
    began=$lemans_now
    # Without job control, a background command would ignore SIGINT.
    set -m
    {
        exec >&6 2>&1 3>&- 5>&- 6>&-
        ulimit -x "$lemans_mark" && lemans_prepare &&
            exec -a bash "$BASH" -c 'eval -- "$(</dev/stdin)" </dev/null'
    } <"$lemans_files.command" &
    child=$!
    set +m
    while kill -0 "$child"; do
        lemans_clock
        if ((lemans_now - began > lemans_centiseconds)); then
            LC_ALL=C lemans_kill_marked "$lemans_mark"
            status=timeout
            break
        elif lemans_collect; then
            idle=0
            ((++reads % 32)) || lemans_trim
        else
            lemans_pause $((idle++))
        fi
    done
    [[ $status ]] || { wait "$child"; status=$?; }
    lemans_collect
    lemans_trim
    echo "$status $lemans_omitted" >"$lemans_files.status"
    # Without a reader, background processes would block or get SIGPIPE.
    cd /
    exec cat <&5 3>&- 6>&-
}

lemans_start() {
    (
        set -m
        lemans_supervise &
    ) </dev/null >/dev/null 2>&1
}

lemans_supervisor_has_died() {
    local pid line
    read -r pid <"$lemans_files.claim" || return
    read -r line <"/proc/$pid/stat" || return 0
    [[ ${line##*) } == [ZX]* ]]
}

# Waits for $1 seconds at most. The output goes along if it has no more than $2 bytes.
lemans_report() {
    local idle=0 pid status omitted size
    # A command may have frozen it.
    read -r pid <"$lemans_files.claim" && kill -CONT "$pid"
    SECONDS=0
    until read -r status omitted <"$lemans_files.status"; do
        if [[ ! -d ${lemans_files%/*} ]] || ((SECONDS >= $1)) && [[ ! -s $lemans_files.claim ]]; then
            echo "lemans-unclaimed"
            return
        elif lemans_supervisor_has_died; then
            read -r status omitted <"$lemans_files.status" && break
            # On a full disk the file is made, and stays empty.
            [[ ! -e $lemans_files.status ]] || { echo "lemans-unclaimed"; return; }
            LC_ALL=C lemans_kill_marked "$lemans_mark"
            status=killed omitted=0
            break
        elif ((SECONDS >= $1)); then
            echo "lemans-running"
            return
        fi
        lemans_pause $((idle++))
    done
    size=$(wc -c <"$lemans_files.output") || { echo "lemans-unclaimed"; return; }
    lemans_count_kills
    if ((size > $2)); then
        echo "lemans-ended $status $omitted $lemans_kills file ."
    else
        size=$(base64 <"$lemans_files.output") && echo "lemans-ended $status $omitted $lemans_kills inline $size."
    fi
} 2>/dev/null

# The service's own folder may have been removed, and every new bash would complain of that.
cd /
exec 3<> <(:)
