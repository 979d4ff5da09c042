#!/usr/bin/env bash
# Totals sales.csv by region. From scripts/examples/jobs:
#   mlxcluster submit --source report/ --input sales.csv:sales.csv -- bash report.sh
set -euo pipefail

echo "Reading $(($(wc -l <sales.csv) - 1)) sales on $(hostname)."
awk -F, 'NR > 1 { total[$1] += $2 } END { for (region in total) print region "," total[region] }' sales.csv |
  sort | tee outputs/totals.csv
