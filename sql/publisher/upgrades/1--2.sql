/* From the objects of 0.1.0 to those of 0.2.0. */

ALTER TABLE cdc_internal.service ALTER format SET DEFAULT 2;
