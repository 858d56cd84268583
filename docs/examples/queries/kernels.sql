-- GPU time by kernel, as in `report --view kernels`.
SELECT name, kind, count(*) AS calls, sum(duration_ns) AS total_ns
FROM events
WHERE kind IN ('compute', 'communication', 'copy')
GROUP BY name, kind
ORDER BY total_ns DESC
