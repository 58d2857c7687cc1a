"""The parts that every layer uses: errors, findings, progress, processes and the masking of secrets."""
