# Sets lemans_kills to the kernel's count of the container's processes that it killed for want of memory.
lemans_count_kills() {
    local file key value group=
    lemans_kills=0
    while IFS=: read -r key _ value; do [[ $key == 0 ]] && group=$value; done </proc/self/cgroup
    for file in /sys/fs/cgroup/{memory/memory.oom_control,"$group"/memory.events,memory.events}; do
        [[ -r $file ]] || continue
        while read -r key value; do [[ $key == oom_kill ]] && lemans_kills=$value; done <"$file"
        break
    done
    ((lemans_kills < 99999)) || lemans_kills=99999
} 2>/dev/null
