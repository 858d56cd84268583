-- Each process's step time, as in `report --view steps`.
SELECT job, rank, host, pid, count(*) AS steps, sum(duration_ns) AS total_ns,
       max(duration_ns) AS max_ns, avg(loading_ns) AS mean_loading_ns
FROM steps
GROUP BY job, rank, host, pid
ORDER BY total_ns DESC
