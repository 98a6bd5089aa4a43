name: GPU

# Never on pull_request: a fork's code must not run on a self-hosted machine.
on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  gpu:
    runs-on: [self-hosted, linux, cuda]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/nox
        with:
          # Some of the nightly Paddles that paddlefleet pins are built for this Python alone.
          python: "3.12"
      # deep_ep needs two GPUs or more.
      - run: >-
          nox -s gpu -- --require flashmask_attention --require deep_gemm --require deep_ep
          --json gpu.json --markdown "$GITHUB_STEP_SUMMARY"
        # Before the job's own limit, so that what there is gets uploaded.
        timeout-minutes: 230
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-record
          include-hidden-files: true
          path: |
            gpu.json
            .nox/gpu-cells/*/pytest.log
            .nox/gpu-cells/*/checks.xml
