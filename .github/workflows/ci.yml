name: CI

on:
  pull_request:
  merge_group:
  push:
    branches: [main]

permissions:
  contents: read

env:
  COVERAGE: "1"
  GLOO_SOCKET_IFNAME: lo

jobs:
  cells:
    runs-on: ubuntu-latest
    outputs:
      cells: ${{ steps.list.outputs.cells }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/nox
      - id: list
        run: nox -s cells | grep '^cells=' >> "$GITHUB_OUTPUT"

  matrix:
    needs: cells
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.cells.outputs.cells) }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/nox
      # The table job writes the one summary.
      - run: GITHUB_STEP_SUMMARY='' nox -s matrix -- "$CELL" --json "cell-$CELL.json"
        env:
          CELL: ${{ matrix.cell }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-cell-${{ matrix.cell }}
          include-hidden-files: true
          path: |
            cell-*.json
            build/coverage

  table:
    needs: matrix
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/nox
      - uses: actions/download-artifact@v5
        with:
          pattern: results-cell-*
          merge-multiple: true
      - run: nox -s table -- cell-*.json

  sessions:
    name: ${{ matrix.session }} (${{ matrix.python }})
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: [lint, workflows, consumers, rehearse, mutants, torch, package]
        python: ["3.11"]
        include:
          - { session: tests, python: "3.10" }
          - { session: tests, python: "3.13" }
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/nox
        with:
          python: ${{ matrix.python }}
      - run: nox -s ${{ matrix.session }}
      - uses: actions/upload-artifact@v4
        with:
          name: coverage-${{ matrix.session }}-${{ matrix.python }}
          include-hidden-files: true
          if-no-files-found: ignore
          path: build/coverage

  coverage:
    needs: [matrix, sessions]
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: ./.github/actions/nox
      - uses: actions/download-artifact@v5
        with:
          pattern: results-cell-*
          merge-multiple: true
      - uses: actions/download-artifact@v5
        with:
          pattern: coverage-*
          merge-multiple: true
          path: build/coverage
      - run: nox -s coverage -- "$BASE"
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || 'HEAD~1' }}

  # The one job to require in branch protection. GitHub counts a skipped job as passed, so this one always runs.
  required:
    needs: [cells, matrix, table, sessions, coverage]
    if: always()
    runs-on: ubuntu-latest
    steps:
      - run: echo "$NEEDS" | jq --exit-status 'all(.result == "success")'
        env:
          NEEDS: ${{ toJSON(needs) }}
