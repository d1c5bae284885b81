#!/bin/sh
# Writes a program's man page from its own help, so that no option is described twice.
# Usage: page.sh PROGRAM SECTION VERSION OUTPUT
set -eu
name=$(basename "$1")
here=$(dirname "$0")

help=$("$1" --help)
case $help in
  *Subcommands:*)
    # Each command's own help has its usage and its footer, which --help-all leaves out.
    commands=$(printf '%s\n' "$help" | sed -n '/^Subcommands:/,/^$/s/^  \([a-z][a-z-]*\) .*/\1/p')
    for command in $commands; do
      help=$(printf '%s\n@%s\n' "$help" "$command" && "$1" "$command" --help)
    done
    ;;
esac

{
  printf '.TH %s %s "" "gpuadmit %s"\n' "$name" "$2" "$3"
  printf '%s\n' "$help" | awk -v name="$name" -f "$here/help.awk"
  cat "$here/$name.roff"
} >"$4"
