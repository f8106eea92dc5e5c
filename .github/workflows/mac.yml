name: Mac

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: mac-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: 0
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  metal:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Build, with Xcode's Python
        id: build
        run: cargo test --locked --no-run
        env:
          PYTHON: /usr/bin/python3
      - name: Test
        run: cargo test --locked --no-fail-fast
        env:
          PYTHON: /usr/bin/python3
      # With --device gpu, a runner that has no Metal device fails rather than checking the CPU.
      - name: Check Metal against the CPU on real models
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          for model in HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolVLM-256M-Instruct; do
            target/debug/tailrace check --device gpu --model "$model"
          done
