-- The lines at which samples found the threads, and in which state.
SELECT function, file, line, state, sum(samples) AS samples, sum(duration_ns) AS total_ns
FROM samples
GROUP BY function, file, line, state
ORDER BY total_ns DESC
