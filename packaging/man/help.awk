# Turns CLI11's help into roff. A line "@COMMAND" comes before the help of each command.

function escape(text) {
  gsub(/\\/, "\\e", text)
  gsub(/-/, "\\-", text)
  return "\\&" text
}

/^@/ {
  if (!in_command) print ".SH COMMANDS"
  in_command = 1
  print ".SS " substr($0, 2)
  getline
  summary = $0
  next
}

NR == 1 {
  print ".SH NAME"
  print name " \\- " tolower(substr($0, 1, 1)) substr($0, 2, length($0) - 2)
  next
}

/^Usage: / {
  if (!in_command) print ".SH SYNOPSIS"
  print ".B " escape(substr($0, 8))
  if (in_command) print ".PP\n" escape(summary)
  next
}

/^[A-Z][a-z]*:$/ {
  skipping = $0 == "Subcommands:"
  if (!in_command && !skipping) print ".SH OPTIONS"
  next
}

/^$/ { skipping = 0; next }
skipping { next }

# The rest of an entry whose name fills its line.
/^    / {
  sub(/^ +/, "")
  print escape($0)
  next
}

# What holds for every command is said once, for the program.
/^  / {
  if (in_command && $1 in common) next
  if (!in_command) common[$1] = 1
  # Descriptions start in column 31, unless the name reaches that far.
  own_line = substr($0, 30, 1) != " " || substr($0, 31) ~ /^(REQUIRED)?$/ || / Excludes: /
  term = own_line ? $0 : substr($0, 1, 30)
  sub(/ Excludes: .*/, "", term)
  sub(/ REQUIRED/, " (required)", term)
  sub(/,/, ", ", term)
  gsub(/^ +| +$/, "", term)
  print ".TP\n.B " escape(term)
  if (!own_line) print escape(substr($0, 31))
  next
}

!($0 in common) {
  if (!in_command) common[$0] = 1
  print ".PP\n" escape($0)
}
