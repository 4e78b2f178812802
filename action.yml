name: screener gate
description: Checks that every file of a model's release matches its source, and writes the job's summary.
branding:
  icon: check-circle
  color: green

inputs:
  source:
    description: The model or adapter that you trust, as a path, a Hub repo or a bucket's URL.
    required: true
  candidates:
    description: Its merges, conversions and quantizations, one a line. A line may be a pattern, such as dist/*.gguf.
    required: true
  base:
    description: The model that the source was tuned from, if its files do not name it.
    default: ''
  arguments:
    description: Further options for screener gate, with one word on each line.
    default: ''
  python:
    description: The Python, 3.11 or later, to install screener with.
    default: python3
  screener:
    description: A screener program that is already installed. Nothing is installed then.
    default: ''

outputs:
  junit:
    description: The path of the JUnit XML.
    value: ${{ steps.gate.outputs.junit }}
  model-card:
    description: The path of a Markdown section for the model card.
    value: ${{ steps.gate.outputs.model-card }}

runs:
  using: composite
  steps:
    # Inputs reach the shell only as variables, so that no name can become a command.
    - name: Install screener
      if: inputs.screener == ''
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/screener"
        "$RUNNER_TEMP/screener/bin/pip" install --quiet \
          --constraint "$GITHUB_ACTION_PATH/constraints.txt" "${GITHUB_ACTION_PATH}[buckets]"

    - name: Gate the release
      id: gate
      shell: bash
      env:
        SOURCE: ${{ inputs.source }}
        CANDIDATES: ${{ inputs.candidates }}
        BASE: ${{ inputs.base }}
        ARGUMENTS: ${{ inputs.arguments }}
        SCREENER: ${{ inputs.screener }}
      run: |
        reports=$(mktemp -d "$RUNNER_TEMP/gate.XXXXXX")
        options=(--db :memory: --markdown "$reports/summary.md")
        options+=(--junit "$reports/junit.xml" --model-card "$reports/card.md")
        if [ -n "$BASE" ]; then options+=(--base "$BASE"); fi
        while read -r word; do
          if [ -n "${word%$'\r'}" ]; then options+=("${word%$'\r'}"); fi
        done <<< "$ARGUMENTS"

        files=()
        while read -r line; do
          line=${line%$'\r'}
          if [ -z "$line" ]; then continue; fi
          # A pattern that matches nothing is passed on as it is, and fails as unreadable.
          if [ -e "$line" ] || ! compgen -G "$line" > /dev/null; then
            files+=("$line")
          else
            while IFS= read -r file; do files+=("$file"); done < <(compgen -G "$line" | sort)
          fi
        done <<< "$CANDIDATES"

        # The runner would obey a printed name that looks like one of its commands.
        pause=$(basename "$reports")$RANDOM$RANDOM
        echo "::stop-commands::$pause"
        code=0
        "${SCREENER:-$RUNNER_TEMP/screener/bin/screener}" gate "${options[@]}" -- "$SOURCE" "${files[@]}" 2>&1 || code=$?
        echo "::$pause::"

        if [ -s "$reports/summary.md" ]; then
          cat "$reports/summary.md" >> "$GITHUB_STEP_SUMMARY"
          printf 'junit=%s\nmodel-card=%s\n' "$reports/junit.xml" "$reports/card.md" >> "$GITHUB_OUTPUT"
        else
          echo "The release was not checked: screener ended with code $code. The log says why." >> "$GITHUB_STEP_SUMMARY"
        fi
        exit "$code"
