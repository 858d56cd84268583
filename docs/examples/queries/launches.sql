-- How long GPU work waited after its launch. If it hardly does, the GPU is waiting for the host.
WITH launches AS (
  -- A runtime call and the driver call inside it share their id.
  SELECT host, process_id, correlation_id, min(start_ns) AS launch_ns
  FROM events
  WHERE device IS NULL AND correlation_id IS NOT NULL
  GROUP BY host, process_id, correlation_id
)
SELECT name, count(*) AS calls, avg(start_ns - launch_ns) AS mean_queued_ns
FROM events JOIN launches USING (host, process_id, correlation_id)
WHERE kind IN ('compute', 'communication', 'copy')
GROUP BY name
ORDER BY mean_queued_ns
