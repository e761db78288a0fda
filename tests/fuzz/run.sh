#!/usr/bin/env bash
# Fuzzes the named targets, or all: tests/fuzz/run.sh SECONDS [TARGET...]. See docs/limits.md.
# Corpora, and any input that fails, go to build/fuzz/corpus.
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=$1
shift
[ $# -gt 0 ] || set -- names log records cache parts header quantization model

for target; do
  corpus=build/fuzz/corpus/$target
  mkdir -p "$corpus"
  case $target in
    names) printf 'blocked,strip=32,block=64,band=16,runs=2,threads=1' >"$corpus/seed" ;;
    log) cp tests/samples/*.jsonl "$corpus" ;;
    records) sed 's/"device":"[^"]*"/"device":"@"/' tests/samples/tuning_records_v1.jsonl >"$corpus/seed" ;;
  esac
  case $target in
    header | quantization | model) program=(python tests/fuzz/checkpoint_parsers.py) ;;
    *) program=(build/fuzz/tests/fuzz/nybble_fuzz) ;;
  esac
  scratch=$(mktemp -d)
  NYBBLE_FUZZ=$target TMPDIR=$scratch OMP_NUM_THREADS=1 "${program[@]}" -max_total_time="$seconds" -timeout=60 \
    -max_len=2048 -len_control=0 -rss_limit_mb=4096 -artifact_prefix="$corpus-" ${FUZZ_OPTIONS:-} "$corpus"
  rm -r "$scratch"
done
