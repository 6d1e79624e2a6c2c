# Reads sm_70 SASS. For the kernels of a few rows, prints how many instructions their innermost loops with MMAs have
# for each byte that a lane loads from global memory. A loop's rare branches count too. The GEMV's loops load only
# weights, and the experts' load inputs as well.

function hex(text, i, value) {
  gsub(/^0x|[^0-9a-f]/, "", text)
  for (i = 1; i <= length(text); i++) value = 16 * value + index("0123456789abcdef", substr(text, i, 1)) - 1
  return value + 0
}

function width(opcode) {
  if (opcode ~ /\.128/) return 16
  if (opcode ~ /\.64/) return 8
  if (opcode ~ /\.[US]16/) return 2
  return opcode ~ /\.[US]8/ ? 1 : 4
}

function add_loop(ratio) {
  if (!loops[family]++) {
    order[++families] = family
    least[family] = most[family] = ratio
  }
  if (ratio < least[family]) least[family] = ratio
  if (ratio > most[family]) most[family] = ratio
  sum[family] += ratio
}

/^arch = / { volta = $3 == "sm_70" }

$1 == "Function" && $2 == ":" {
  family = ""
  if ($3 ~ /gemv_kernelILi1E/) family = "GEMV, one row"
  if ($3 ~ /gemv_kernelILi8E/) family = "GEMV, 2 to 8 rows"
  if ($3 ~ /gemv_kernelILi16E/) family = "GEMV, 9 to 16 rows"
  if ($3 ~ /experts_ungrouped/) family = "experts, one row"
  if ($3 ~ /experts_small_m/) family = "experts, 2 to 32 rows"
  products = bytes = 0
  inner = -1
}

volta && family && $1 ~ /^\/\*[0-9a-f]+\*\/$/ {
  at = hex($1)
  products_before[at] = products
  bytes_before[at] = bytes
  opcode = $2 ~ /^@/ ? $3 : $2
  if (opcode ~ /^HMMA/) products++
  if (opcode ~ /^LDG/) bytes += width(opcode)
  if (opcode != "BRA" || !match($0, /0x[0-9a-f]+ ?;/)) next
  start = hex(substr($0, RSTART, RLENGTH))
  if (start >= at || start <= inner || products == products_before[start] || bytes == bytes_before[start]) next
  inner = at
  add_loop(((at - start) / 16 + 1) / (bytes - bytes_before[start]))
}

END {
  for (i = 1; i <= families; i++) {
    family = order[i]
    printf "%s: %d loops of %.1f to %.1f instructions a byte, %.1f on average\n", family, loops[family], least[family],
      most[family], sum[family] / loops[family]
  }
  exit !families
}
