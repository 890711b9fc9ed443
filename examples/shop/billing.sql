-- Replace the prices with your own. Pro is sold by the seat.
SELECT tallyhook.define_plan('free', '{}', limits => '{"projects": 3}', allowance => '{"renders": 5}'), tallyhook.set_policy(default_plan => 'free');
SELECT tallyhook.define_plan('pro', '{price_monthly,price_yearly}', limits => '{"projects": 50}', allowance => '{"renders": 100}', per_seat => true);
SELECT tallyhook.define_plan('pack', '{price_pack}', credits => '{"renders": 500}');
