"""One class a task: what it stores in a run, and how it evaluates, predicts and exports."""
