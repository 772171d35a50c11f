/*
 * Two-way subscriptions.  Each database that has one is a node, and needs one to every other node, since none passes on
 * what another has sent it.  They are all of one publication, so that a node's changes have one order and one rule.
 */

/* The sequences that give these tables the values of a unique index. */
CREATE FUNCTION cdc_internal.key_sequences(tables regclass[]) RETURNS SETOF regclass
LANGUAGE sql STABLE AS $$
    SELECT DISTINCT seqrelid FROM pg_index, unnest(indkey::smallint[]) number, LATERAL (
        SELECT objid FROM pg_depend
        WHERE (refclassid, refobjid, refobjsubid, deptype) = ('pg_class'::regclass::oid, indrelid, number, 'i')
        UNION ALL
        SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON (classid, objid) = (d.tableoid, d.oid)
        WHERE (adrelid, adnum) = (indrelid, number)) used(id)
    JOIN pg_sequence ON seqrelid = id
    WHERE indisunique AND indrelid = ANY (tables::oid[])
$$;

/* Gives a sequence the numbers past "last" that end in the digit of this node's place. */
CREATE FUNCTION cdc_internal.spacing_statement(sequence text, last bigint, place bigint) RETURNS text
LANGUAGE sql STABLE
RETURN format('ALTER SEQUENCE %s INCREMENT 10 RESTART %s;', sequence, (last / 1000 + 2)::numeric * 1000 + place);

/* Names the sequences that every node would take the same keys from. */
CREATE FUNCTION cdc_internal.mention_sequences(publication integer) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    place      constant bigint := 1 + (SELECT count(*) FROM cdc_internal.peers);
    statements text;
BEGIN
    SELECT string_agg(DISTINCT cdc_internal.spacing_statement(seqrelid::regclass::text, last, place), ' ')
    INTO statements
    FROM cdc_internal.key_sequences(ARRAY(SELECT relation FROM cdc_internal.published_tables(publication))) s
    JOIN pg_sequence ON seqrelid = s, coalesce(pg_sequence_last_value(s), seqstart) last
    WHERE seqincrement = 1 AND seqmin = 1 AND seqmax IN (32767, 2147483647, 9223372036854775807);
    IF statements IS NOT NULL THEN
        RAISE WARNING 'each node would take the same keys from its sequences'
            USING HINT = format('Run this here, and the same on each other node with another last digit: %s',
                                statements);
    END IF;
END $$;

CREATE FUNCTION cdc_internal.check_conflicts(subscription cdc_internal.subscriptions, rule text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF rule IS NOT NULL AND subscription.two_way IS NOT TRUE THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('subscription "%s" is not two-way, so it has no conflicts to settle', subscription.name),
            HINT = 'Create it with two_way => true.';
    END IF;
END $$;

/* Sets the rule of a publication's two-way subscriptions, or with NULL says that it has none. */
CREATE FUNCTION cdc_internal.set_conflicts(publication integer, rule text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM cdc_internal.require_choice('conflicts', rule, '{error, latest, publisher}') WHERE rule IS NOT NULL;
    UPDATE cdc_internal.publications
    SET conflicts = rule, two_way_since = CASE WHEN rule IS NOT NULL THEN coalesce(two_way_since, clock_timestamp()) END
    WHERE id = publication AND conflicts IS DISTINCT FROM rule;
    IF FOUND THEN
        PERFORM cdc_internal.settle((cdc_internal.hold_source(source_id)).id)
        FROM (SELECT source_id FROM cdc_internal.articles WHERE publication_id = publication ORDER BY 1) published;
    END IF;
END $$;

/* For a new two-way subscription.  A "rule" of NULL is that of the publication's others, or else 'error'. */
CREATE FUNCTION cdc_internal.become_node(subscription cdc_internal.subscriptions, rule text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    ours  cdc_internal.publications;
    other text;
BEGIN
    -- Two of these take turns.
    INSERT INTO cdc_internal.node AS n DEFAULT VALUES ON CONFLICT (is_there) DO UPDATE SET id = n.id;
    SELECT * INTO ours FROM cdc_internal.publications WHERE id = subscription.publication_id FOR UPDATE;
    SELECT name INTO other FROM cdc_internal.publications WHERE conflicts IS NOT NULL AND id <> ours.id;
    IF cdc_internal.is_remote() THEN
        RAISE feature_not_supported USING
            MESSAGE = 'a remote publisher cannot have a two-way subscription',
            HINT = 'Each node needs the extension in its own database.';
    ELSIF ours.is_whole THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'a publication of the whole database cannot be two-way', HINT = 'Publish its schemas instead.';
    ELSIF other IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('publication "%s" has two-way subscriptions, and only one publication may', other),
            HINT = 'Add the tables to that one, and subscribe to it.';
    ELSIF rule <> ours.conflicts THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('the publication''s other two-way subscriptions have conflicts => %L', ours.conflicts),
            HINT = 'Leave out conflicts.  cdc.alter_subscription() changes it for them all.';
    END IF;
    PERFORM cdc_internal.require_details(ours.id);
    PERFORM cdc_internal.set_conflicts(ours.id, coalesce(rule, ours.conflicts, 'error'));
    PERFORM cdc_internal.mention_sequences(ours.id);
END $$;

/* Those of these tables, by name, whose changes this node sends to no other.  NULL if it sends none at all. */
CREATE FUNCTION cdc_internal.node_unpublished(caller cdc_internal.caller, names jsonb) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT cdc_internal.require_replicator(caller);

    SELECT to_jsonb(string_agg(table_name, ', ' ORDER BY table_name))
    FROM cdc_internal.publications p, jsonb_array_elements_text(names) listed(quoted),
         LATERAL (SELECT array_to_string(parse_ident(quoted), '.')) shown(table_name)
    WHERE conflicts IS NOT NULL AND NOT EXISTS (
        SELECT FROM cdc_internal.sources s JOIN cdc_internal.articles ON source_id = s.id
        WHERE publication_id = p.id AND relation = to_regclass(quoted));
$$;
