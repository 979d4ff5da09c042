#!/usr/bin/env bash
# Serves the HTTP API and the chat page. They run beside the model, so this starts that too, and
# takes the same arguments as launch_inference.sh.
exec "$(dirname "$0")/launch_inference.sh" "$@"
