# Copy to .github/workflows/scruple.yml. The gate needs records alone; only the nightly job needs weights.
name: scruple
on:
  pull_request:
  schedule:
    - cron: "17 3 * * *"
permissions:
  contents: read

jobs:
  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    steps:
      # The whole history lets the gate see removed records, anchors and signatures. It holds no weights.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: cargo install --locked --git "$SOURCE"
        env:
          SOURCE: ${{ vars.SCRUPLE_GIT_URL }}
      - run: scruple gate --base "origin/$GITHUB_BASE_REF" --summary "$GITHUB_STEP_SUMMARY" --junit gate.xml

  golden:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: cargo install --locked --git "$SOURCE"
        env:
          SOURCE: ${{ vars.SCRUPLE_GIT_URL }}
      - run: scruple golden check --no-commit
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
