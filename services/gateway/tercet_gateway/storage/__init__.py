"""What outlives a request: stored records, and the jobs that any gateway can take over."""
