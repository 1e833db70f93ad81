name: ferroce
description: Puts a job's later steps on software RDMA, with no privilege and no kernel module
inputs:
  package:
    description: A ferroce wheel, tarball or .deb. With none, cargo builds the action's own revision
    default: ""
  flags:
    description: Flags of `ferroce env`, such as `--log warn`
    default: ""
  activate:
    description: With false, only the command is installed, for `ferroce run`
    default: "true"
runs:
  using: composite
  steps:
    - shell: bash
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
        INPUT_FLAGS: ${{ inputs.flags }}
        INPUT_ACTIVATE: ${{ inputs.activate }}
      run: bash "$GITHUB_ACTION_PATH/scripts/action"
