"""What every layer uses: errors, findings, progress, processes and masking."""
