# Gathers a task's own skills in one folder, without those that the agent is not to have.

# Removes the skill in the folder $1, and every copy of it that the sandbox has.
remove_skill() {
    local skill=$1 real text file
    if [[ -f $skill/SKILL.md ]]; then
        real=$(cd -P -- "$skill" && pwd) && text=$(<"$skill/SKILL.md") || return
        if [[ $(git -c safe.directory='*' -C "$real" log -1 --format=%h -- SKILL.md 2>/dev/null) ]]; then
            echo "$skill is in a git history, where the agent could read it. Keep it out of that repository."
            return 1
        fi
        for file in "${all_skills[@]}"; do
            [[ -f $file && ($file == */"${skill##*/}"/SKILL.md || $file == "$real/SKILL.md") ]] || continue
            [[ $(<"$file") != "$text" || $PWD/ == "${file%SKILL.md}"* ]] || rm -rf -- "${file%/SKILL.md}" || return
        done
    fi
    rm -rf -- "$skill"
}

# Arguments: the folder to fill, the task's folder, and the names to remove, of which * is all.
gather_skills() {
    local target=$1 own=$2 name skill file all_skills=()
    shift 2
    shopt -s nullglob
    (umask 022 && mkdir -p -- "$target" && chmod a+x -- "${target%/*}") || return
    [[ $own ]] || return 0
    [[ -d $own ]] || { echo "warning the task's skills_dir, $own, is no folder in the sandbox"; return; }
    if (($#)); then
        while IFS= read -rd '' file; do all_skills+=("$file"); done < <(
            find / \( -path /proc -o -path /sys -o -path /dev \) -prune -o -name SKILL.md -print0 2>/dev/null
        )
    fi
    for name; do
        if [[ $name == '*' ]]; then
            for skill in "$own"/*; do remove_skill "$skill" || return; done
        elif [[ -e $own/$name ]]; then
            remove_skill "$own/$name" || return
        else
            echo "absent $name"
        fi
    done
    for skill in "$own"/*; do
        [[ ! -e $skill ]] || cp -RHp -- "$skill" "$target" || return
    done
}
