/*
 * The lag, rate and backlog of each leg over the last day, for pgcdc monitor.
 *
 * The log reader takes the samples, so they are there before anyone looks.  It stores one only where it differs from
 * the last.  An idle database therefore writes none, and a sample with no lag and no rate holds until the next.
 */

/*
 * What a sample would have now.  A subscriber's lag counts from when a change was queued, since its commit time is
 * inside the segment, and a damaged segment must not stop the log reader.
 */
CREATE FUNCTION cdc_internal.readings() RETURNS TABLE (leg text, name text, lag real, total numeric, bytes bigint)
LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT 'log', '', round(coalesce(extract(epoch FROM lag), 0), 1)::real, read_lsn - '0/0',
           coalesce(retained_log_bytes, 0)::bigint
    FROM cdc_internal.capture_status(cdc_internal.caller()), cdc_internal.position
    UNION ALL
    SELECT leg, coalesce(name, ''), coalesce(max(extract(epoch FROM age)), 0)::real, coalesce(sum(commands), 0),
           coalesce(sum(bytes), 0)::bigint
    FROM (SELECT 'queue', name, NULL::interval, commands, queue_size
          FROM cdc_internal.publication_status(cdc_internal.caller())
          JOIN cdc_internal.publications ON name = publication LEFT JOIN cdc_internal.queue_head(id) ON true
          UNION ALL
          SELECT 'subscriber', name, age, commands, bytes
          FROM cdc_internal.subscriptions JOIN cdc_internal.deliveries ON subscription_id = id
          LEFT JOIN cdc_internal.backlog(publication_id, coalesce(applied_lsn, kept_lsn)) ON state <> 'expired'
         ) each(leg, name, age, commands, bytes)
    GROUP BY leg, ROLLUP (name);
END $$;

CREATE FUNCTION cdc_internal.last_sample(text, text, timestamptz) RETURNS SETOF cdc_internal.samples
LANGUAGE sql STABLE AS $$
    SELECT * FROM cdc_internal.samples WHERE (leg, name) = ($1, $2) AND at <= $3 ORDER BY at DESC LIMIT 1
$$;

/* For extension/src/cleanup.rs, which says how long ago it last called, or NULL for not since its start. */
CREATE FUNCTION cdc_internal.take_samples(elapsed interval) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    moment constant timestamptz := clock_timestamp();
    cutoff constant timestamptz := moment - interval '25 hours';
BEGIN
    INSERT INTO cdc_internal.samples
    SELECT r.leg, r.name, moment, r.lag, r.total,
           (greatest(r.total, s.total) - s.total) / extract(epoch FROM elapsed), r.bytes
    FROM cdc_internal.readings() r LEFT JOIN cdc_internal.last_sample(r.leg, r.name, moment) s ON true
    -- A sample adds a little to the retained WAL, which must be no reason for another.
    WHERE (s.lag, s.total, s.rate) IS DISTINCT FROM (r.lag, r.total, 0)
       OR abs(r.bytes - s.bytes) > CASE r.leg WHEN 'log' THEN 2 ^ 20 ELSE 0 END
    ON CONFLICT DO NOTHING;

    -- The last one before the cutoff still tells how the day began.
    IF FOUND THEN
        DELETE FROM cdc_internal.samples WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM cdc_internal.samples s
            WHERE at < cutoff AND (
                at < (SELECT at FROM cdc_internal.last_sample(s.leg, s.name, cutoff))
                OR name <> '' AND (leg, name) NOT IN (
                    SELECT 'queue', name FROM cdc_internal.publications
                    UNION ALL SELECT 'subscriber', name FROM cdc_internal.subscriptions))
            ORDER BY at LIMIT 2000));
    END IF;
END $$;

/* The rates of the last 5 to 20 seconds.  An older sample means a pause before those, unless nobody was sampling. */
CREATE FUNCTION cdc_internal.rates(caller cdc_internal.caller) RETURNS TABLE (leg text, name text, rate real)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT r.leg, r.name, (greatest(r.total - s.total, 0) / least(extract(epoch FROM now() - s.at), 20))::real
    FROM cdc_internal.readings() r, cdc_internal.last_sample(r.leg, r.name, now() - interval '5 s') s
    WHERE (r.leg = 'log' OR (SELECT cdc_internal.is_replicator(caller)))
      AND (SELECT is_decoding OR is_paused FROM cdc_internal.reader(), cdc_internal.log_reader);
END $$;

/* The highest values in each 120th of a span that ends now.  They are NULL where the log reader took no sample. */
CREATE FUNCTION cdc_internal.series(caller cdc_internal.caller, leg text, name text, span interval)
RETURNS TABLE (ending timestamptz, lag real, rate real, bytes bigint)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    step constant interval := span / 120;
    last constant timestamptz := date_bin(step, now(), 'epoch') + step;
BEGIN
    PERFORM cdc_internal.require_replicator(caller) WHERE leg <> 'log';
    RETURN QUERY
    SELECT least(t, now()), coalesce(peak.lag, held.lag), coalesce(peak.rate, held.rate),
           coalesce(peak.bytes, held.bytes)
    FROM generate_series(last - span + step, last, step) t
    CROSS JOIN LATERAL (SELECT max(s.lag), max(s.rate), max(s.bytes) FROM cdc_internal.samples s
                        WHERE (s.leg, s.name) = (series.leg, series.name) AND at > t - step AND at <= t
                       ) peak(lag, rate, bytes)
    LEFT JOIN cdc_internal.last_sample(series.leg, series.name, t) held
        ON (held.lag, held.rate) = (0, 0) OR held.at > least(t, now()) - interval '30 s'
    ORDER BY t;
END $$;
