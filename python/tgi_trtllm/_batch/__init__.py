"""An answer for each row of a table: the `batch` command, and the stages of Ray Data."""
