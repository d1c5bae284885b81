# shellcheck shell=bash
# Completion for gpuadmit and gpuadmitd. Commands and options are read from the program's --help.

# The value that an option takes, such as FILE. Nothing for a flag.
_gpuadmit_value_of() {
  [[ $2 =~ ^--[a-z-]+$ ]] && sed -n "s/^  $2 \([A-Z][^ a-z=]*\)\([ =].*\)\?$/\1/p" <<<"$1"
}

# The values of one key in what a command prints with --json. A silent daemon must not hang the shell.
_gpuadmit_listed() {
  local key=$1
  shift
  timeout 1 "$@" --json 2>/dev/null | grep -o "\"$key\": *\"\?[0-9A-Za-z-]*" | sed 's/.*[:" ]//'
}

_gpuadmit() {
  local program=${1/#\~/$HOME} current=$2 previous=$3
  local help commands command=() socket=() at word value words=
  help=$("$program" --help 2>/dev/null)
  commands=$(sed -n 's/^  \([a-z][a-z-]*\)  .*/\1/p' <<<"$help")
  for ((at = 1; at < COMP_CWORD; at++)); do
    word=${COMP_WORDS[at]}
    if [[ $word == -- ]]; then
      if declare -F _command_offset >/dev/null; then
        _command_offset $((at + 1))
      fi
      return
    elif [[ ${COMP_WORDS[at - 1]} == --socket ]]; then
      socket=(--socket "$word")
    elif ((${#command[@]} == 0)) && [[ $word ]] && grep -qxF -e "$word" <<<"$commands"; then
      command=("$word")
      help=$("$program" "$word" --help 2>/dev/null)
    fi
  done

  value=$(_gpuadmit_value_of "$help" "$previous")
  if [[ -z $value && $current == -* ]]; then
    words=$(sed -n 's/^  \(-[a-z],\)\?\(--[a-z-]*\).*/\2/p' <<<"$help")
  elif [[ -z $value && ${#command[@]} == 0 ]]; then
    words=$commands
  elif [[ -z $value ]]; then
    value=$(sed -n '/^Arguments:/{n;s/^  \([A-Z]*\).*/\1/p}' <<<"$help")
  fi
  case $value in
    DEVICE) words=$(_gpuadmit_listed device_ordinal "$program" records "${socket[@]}") ;;
    ID)
      [[ $previous != --request-id ]] || return 0
      local kind='^[0-9]'
      [[ ${command[0]} != cancel ]] || kind=^w
      words=$(_gpuadmit_listed id "$program" grants "${socket[@]}" | grep "$kind")
      ;;
    WHAT) words='user label device' ;;
    FILE | DIR | PATH | MACHINE | MODELS) compopt -o default 2>/dev/null ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -F _gpuadmit gpuadmit gpuadmitd gpuadmit-kubelet-plugin
