"""`lemans shell`: a terminal in a task's sandbox, with its grader at hand."""
