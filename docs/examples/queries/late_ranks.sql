-- How often each rank was the last to enter a numbered collective, and how long after the first it came.
-- The last may itself have waited in another group: `planetrace report` follows that to the cause.
WITH matched AS (
  SELECT job, max_by(rank, start_ns) AS rank, max(start_ns) - min(start_ns) AS late_ns
  FROM collectives
  WHERE sequence IS NOT NULL AND peer IS NULL AND NOT is_open
  GROUP BY job, communicator, name, sequence, is_on_gpu
  HAVING count(*) > 1
)
SELECT job, rank, count(*) AS times_last, sum(late_ns) AS late_ns
FROM matched
GROUP BY job, rank
ORDER BY late_ns DESC
