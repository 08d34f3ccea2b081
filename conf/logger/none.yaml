# No metrics are logged. results.json and the report are still written.
{}
