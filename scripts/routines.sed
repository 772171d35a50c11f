# Makes the second half of an upgrade script out of an extension's script, with sed -E.
# Statements that make or alter what holds data are left out, since the first half migrates that by hand.
/^(CREATE (SCHEMA|(UNLOGGED )?TABLE|(UNIQUE )?INDEX|SEQUENCE|TYPE|CAST|EVENT TRIGGER)|ALTER TABLE) /{
    :statement
    /;( +--[^\n]*)?$/!{
        N
        b statement
    }
    d
}
s/^CREATE (FUNCTION|PROCEDURE|AGGREGATE|VIEW) /CREATE OR REPLACE \1 /
