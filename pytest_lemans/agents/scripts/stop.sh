# Kills the process whose id is in the file $1, and what it waits for. A server that the model started has lost its
# parent or has a process group of its own, and is spared.
stop_program() {
    local root path line fields pid ancestor parent=() group=() doomed=()
    read -r root <"$1" && [[ $root =~ ^[1-9][0-9]*$ ]] || return
    for path in /proc/[0-9]*/stat; do
        line=
        IFS= read -r -d '' line <"$path"
        [[ $line ]] || continue
        pid=${line%% *} fields=(${line##*) })
        parent[pid]=${fields[1]} group[pid]=${fields[2]}
    done
    for pid in "${!parent[@]}"; do
        for ((ancestor = pid; ancestor > 1 && ancestor != root; ancestor = ${parent[ancestor]:-0})); do :; done
        ((ancestor == root)) && [[ ${group[pid]} == "${group[root]}" ]] && doomed+=("$pid")
    done
    kill -KILL "${doomed[@]}"
} 2>/dev/null
