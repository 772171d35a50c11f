//! What the name of a built-in type tells about its values.

/// Whether every value of type `narrow` reads as the same value of type `wide`. Both are as `format_type` spells them.
pub fn holds(wide: &str, narrow: &str) -> bool {
    if let (Some(wide), Some(narrow)) = (wide.strip_suffix("[]"), narrow.strip_suffix("[]")) {
        return holds(wide, narrow);
    }
    let ((wide_name, wide_limits), (name, limits)) = (split(wide), split(narrow));
    let is_as_long = match (&wide_limits[..], &limits[..]) {
        ([], _) => true,
        ([wide], [narrow]) => wide >= narrow,
        _ => false,
    };
    let digits = |integer: &str| {
        [("smallint", 5), ("integer", 10), ("bigint", 19)].iter().find(|known| known.0 == integer).map(|known| known.1)
    };
    match (wide_name.as_str(), name.as_str()) {
        _ if wide == narrow => true,
        ("integer" | "bigint", _) => digits(&name).is_some() && digits(&name) < digits(&wide_name),
        ("numeric", _) if name == "numeric" || digits(&name).is_some() => {
            match (&wide_limits[..], &digits(&name).map_or(limits, |digits| vec![digits, 0])[..]) {
                ([], _) => true,
                ([wide_all, wide_scale], [all, scale]) => wide_scale >= scale && wide_all - wide_scale >= all - scale,
                _ => false,
            }
        }
        ("double precision", "real") => true,
        ("text" | "character varying", "text" | "character varying") => is_as_long,
        (kind, _) => {
            kind == name
                && (kind == "bit varying" || kind.starts_with("time ") || kind.starts_with("timestamp "))
                && is_as_long
        }
    }
}

/// Whether the type's binary form means the same on every server. A user's type may hold OIDs.
pub fn has_portable_binary_form(spelling: &str) -> bool {
    // Not interval: a server before 17 would take an infinite one for a long one.
    const PORTABLE: &str = "boolean,smallint,integer,bigint,real,double precision,numeric,money,date,\
        time without time zone,time with time zone,timestamp without time zone,timestamp with time zone,bytea,text,\
        character varying,character,bpchar,name,uuid,json,jsonb,inet,cidr,macaddr,point,bit,bit varying";
    let (name, _) = split(spelling.trim_end_matches("[]"));
    PORTABLE.split(',').any(|portable| portable == name)
}

/// `timestamp(3) with time zone` is `timestamp with time zone` and 3.
fn split(spelling: &str) -> (String, Vec<i32>) {
    let parts = spelling.split_once('(').and_then(|(before, rest)| {
        let (limits, after) = rest.split_once(')')?;
        Some((format!("{before}{after}"), limits.split(',').map(|limit| limit.parse().ok()).collect::<Option<_>>()?))
    });
    parts.unwrap_or_else(|| (spelling.into(), Vec::new()))
}

#[cfg(test)]
mod tests {
    use super::holds;

    #[test]
    fn a_wider_type_holds_a_narrower_and_not_the_reverse() {
        for (wide, narrow) in [
            ("bigint", "integer"),
            ("integer[]", "smallint[]"),
            ("numeric", "bigint"),
            ("numeric(12,2)", "integer"),
            ("numeric(14,4)", "numeric(12,2)"),
            ("double precision", "real"),
            ("text", "character varying(5)"),
            ("character varying(6)", "character varying(5)"),
            ("timestamp with time zone", "timestamp(3) with time zone"),
        ] {
            assert!(holds(wide, narrow) && !holds(narrow, wide), "{wide}, {narrow}");
        }
        for (one, other) in [
            ("numeric(12,4)", "numeric(12,2)"),
            ("numeric(11,2)", "integer[]"),
            ("timestamp with time zone", "timestamp without time zone"),
            ("character(6)", "character(5)"),
            ("bigint", "text"),
        ] {
            assert!(!holds(one, other) && !holds(other, one), "{one}, {other}");
        }
    }
}
