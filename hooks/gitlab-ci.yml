# Copy into .gitlab-ci.yml, and set SCRUPLE_GIT_URL. Only the scheduled job needs the remote's keys.
.scruple:
  image: rust:1
  variables:
    # The whole history lets the gate see removed records, anchors and signatures. It holds no weights.
    GIT_DEPTH: 0
  before_script:
    - cargo install --locked --git "$SCRUPLE_GIT_URL"

gate:
  extends: .scruple
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - git fetch --tags origin "$CI_MERGE_REQUEST_TARGET_BRANCH_NAME"
    - scruple gate --base "origin/$CI_MERGE_REQUEST_TARGET_BRANCH_NAME" --summary gate.md --junit gate.xml
  artifacts:
    when: always
    paths: [gate.md]
    reports:
      junit: gate.xml

golden:
  extends: .scruple
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  script:
    - scruple golden check --no-commit
