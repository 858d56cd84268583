-- What each host delivered and lost, as in the report's summary. Run it first: a query of a host
-- that is not complete may mislead.
SELECT host, host_status, count(pid) AS processes, sum(events) AS events, sum(dropped) AS dropped
FROM processes
GROUP BY host, host_status
ORDER BY host
