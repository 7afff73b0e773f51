# Lists and kills processes with bash builtins alone, so that it starts none itself.

scan() {
    parent=() started=() alive=()
    local path line pid fields
    for path in /proc/[0-9]*/stat; do
        line=
        { IFS= read -r -d '' line <"$path"; } 2>/dev/null
        [[ $line ]] || continue
        pid=${line%% *}
        # The name may hold spaces, newlines and brackets; the fields follow its last bracket.
        fields=(${line##*) })
        parent[pid]=${fields[1]}
        started[pid]=${fields[19]}
        # A zombie that still has threads is running.
        [[ ${fields[0]} == [ZX] && ${fields[17]} -le 1 ]] || alive[pid]=1
    done
}

list_processes() {
    local pid flags path boot
    scan
    while read -r _ _ _ flags _ _ _ path; do
        [[ $flags != 00010000 || $path != /* || $path == */lemans* || ! -S $path ]] || echo "socket $path"
    done 2>/dev/null </proc/net/unix
    for pid in "${!alive[@]}"; do echo "process $pid:${started[pid]}"; done
    read -r boot </proc/sys/kernel/random/boot_id
    echo "namespace $(readlink /proc/self/ns/pid) $boot"
}

# Kills all but the given PID:START_TIME processes, their descendants, and this shell's ancestors.
# An ancestor protects no other child: it is the backend's own, and started the agent's commands too.
kill_all_except() {
    local recorded=" $* " pid ancestor found before after ours
    trap 'kill -CONT -1 2>/dev/null' EXIT
    while :; do
        read -r _ _ _ _ before </proc/loadavg
        kill -STOP -1 2>/dev/null
        scan
        ours=([1]=1)
        for ((pid = $$; pid > 0; pid = ${parent[pid]:-0})); do ours[pid]=1; done
        found=
        for pid in "${!alive[@]}"; do
            [[ ${ours[pid]} ]] && continue
            for ((ancestor = pid; ancestor > 0 && !${ours[ancestor]:-0}; ancestor = ${parent[ancestor]:-0})); do
                [[ $recorded == *" $ancestor:${started[ancestor]} "* ]] && continue 2
            done
            kill -KILL "$pid" 2>/dev/null
            found=1
        done
        # A process born during the pass may have been missed.
        read -r _ _ _ _ after </proc/loadavg
        [[ $found || $before != "$after" ]] || return 0
    done
}
