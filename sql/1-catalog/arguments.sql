/* Checks on users' arguments, and the quoting of names in hints. */

CREATE FUNCTION cdc_internal.require_argument(name text, value anyelement) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF value IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s must not be null', name);
    END IF;
END $$;

CREATE FUNCTION cdc_internal.require_name(name text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF coalesce(octet_length(name), 0) NOT BETWEEN 1 AND 63 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'name must have 1 to 63 bytes';
    END IF;
END $$;

/* Raises an error unless an option has one of its few values. */
CREATE FUNCTION cdc_internal.require_choice(name text, value text, choices text[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (value = ANY (choices)) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            '%s must be ''%s'' or %L', name, array_to_string(trim_array(choices, 1), ''', '''),
            choices[cardinality(choices)]);
    END IF;
END $$;

/* The error for a new consumer, publication or subscription whose name is taken. */
CREATE FUNCTION cdc_internal.refuse_duplicate(kind text, name text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE duplicate_object USING
        MESSAGE = format('%s "%s" already exists', kind, name),
        HINT = format('Choose another name, or call cdc.drop_%s() first.', kind);
END $$;

/*
 * Intervals compare by their sums.  So one with a million years, less about as many days, passes for small, and
 * overflows where it is used.
 */
CREATE FUNCTION cdc_internal.has_negative_part(span interval) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN date_trunc('month', span) < '0' OR extract(day FROM span) < 0 OR span - date_trunc('day', span) < '0';

/* A name in a command that someone is to paste into a shell. */
CREATE FUNCTION cdc_internal.shell_word(word text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN word ~ '^[[:alnum:]_][[:alnum:]_.-]*$' THEN word
            ELSE '''' || replace(word, '''', $$'\''$$) || '''' END;

/*
 * An address is shown and logged, so it must be free of secrets.  Only what has the form of a connection string, with
 * keywords that are known to hold none, can be: a password with a slip beside it is a password still.
 */
CREATE FUNCTION cdc_internal.is_plain_address(address text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $body$
    SELECT CASE
        WHEN address ~ '^\s*postgres(ql)?://'
            THEN address ~ format(
                '^[^/]*//([^/@:?=]*@)?(,?(\[[^]@]*\]|[^/@:?=,]*)(:\d*)?)*(/[^?@=]*)?([?]|([?&]%s=[^&=]*)*)$', keyword)
        WHEN address ~* '(ssl)?password\s*=|://[^/@]*:[^@]*@' THEN false
        ELSE address !~ '='
             OR address ~ format($re$^\s*(%s\s*=\s*('(\\.|[^\\'])*'\s*|(\\.|[^\\'\s=])(\\.|[^\\\s])*(\s+|$)|\Z))*\Z$re$,
                                 keyword) END
    FROM (SELECT '(host|hostaddr|port|dbname|user|passfile|service|options|connect_timeout|client_encoding'
                 '|channel_binding|(fallback_)?application_name|keepalives\w*|tcp_user_timeout'
                 '|target_session_attrs|load_balance_hosts|require\w+'
                 '|ssl(?!password)\w+|gss\w+|krbsrvname|m(in|ax)_protocol_version)') known(keyword)
$body$;
