-- Time in transfer, as in `report --view collectives`. A member that comes early also waits, so
-- each collective counts from when its last member arrived. Those with no sequence number, such as
-- NCCL's all-to-alls, are left out: the report matches them by time.
WITH matched AS (
  SELECT job, name, max_by(bytes, start_ns) AS bytes, max_by(duration_ns, start_ns) AS transfer_ns
  FROM collectives
  WHERE sequence IS NOT NULL AND peer IS NULL AND NOT is_open AND duration_ns IS NOT NULL
  GROUP BY job, communicator, name, sequence, is_on_gpu
  HAVING count(*) > 1
)
SELECT job, name, bytes, count(*) AS calls, sum(transfer_ns) AS total_ns
FROM matched
GROUP BY job, name, bytes
ORDER BY total_ns DESC
