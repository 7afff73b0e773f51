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
