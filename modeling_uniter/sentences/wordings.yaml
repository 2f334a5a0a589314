# Each rule lists its wordings. `[a|b]` is a choice, and `{name}` is a slot or another rule.

framed:
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "[a|the|] [photo|picture|image|shot|snapshot|photograph|view|scene] [of|of|with|showing|that shows|featuring|containing|that has] {claim}"
  - "[photos|pictures|images|shots] [of|with|showing] {claim}"
  - "[find|show me|show|search for|looking for|I see|I can see|you can see|we see|here we have|I want|get me|give me] {claim}"
  - "[this|the] [photo|picture|image|scene] [shows|has|contains|features|depicts|includes] {claim}"
  - "{claim} {in_photo}"
  - "{claim} [in|at] [a|the] {scene}"
  - "[a|] {scene} with {claim}"
  - "there {is} {claim} [|{in_photo}]"
in_photo:
  - "in [the|this] [photo|picture|image|scene|shot|frame]"
  - "[here|in view|visible|in sight|pictured|shown|on show]"
where: ["{clause}", "{clause}", "{clause}", "{clause}", "[a|] [photo|picture|image|scene] [where|in which] {clause}", "{in_photo}, {clause}"]
the: [a, a, a, the, the, "", "[one|some|this|that|a]"]
stands: [is, is, is, "[sits|stands|lies|appears|rests|stays|waits]", "[is|can be] [seen|found|located|placed|positioned|situated|shown]", "is [standing|sitting|lying|parked]"]
standing: ["", "", "", "", "", "[standing|sitting|lying|placed|located|positioned|seen|just|directly|somewhere|right|over|resting|parked]", "[that|which] is"]
frame: ["the [photo|picture|image|frame|scene|shot|pic]"]

# One thing is to one `side` of another. `other` is the opposite side.
side_of:
  - "to the {side} of"
  - "to the {side} of"
  - "on the {side} of"
  - "{side} of"
  - "[on|to|at] the {side} [side|hand side] of"
  - "[on|to] the {side}-hand side of"
  - "[at|towards|toward|off to] the {side} of"
  - "[further|farther|more to the] {side} than"
  - "[{side} from|to the {side} from|{side} to|{side}ward of]"
across_claim:
  - "{the} {a} {standing} {side_of} {the} {b}"
  - "{the} {a} {standing} {side_of} {the} {b}"
  - "{the} {a} {standing} {side_of} {the} {b}"
  - "{the} {b} [with|that has|having|and] {the} {a} {standing} [to|on|at] its {other_way}"
  - "{the} {b} [with|and] {the} {a} [to the|on the|] {side} of it"
  - "{the} {a} [on the|to the|at|at the|] {side}[,| and|, and| with|;] {the} {b} [on the|to the|at|at the|] {other}"
  - "{the} {b} [on the|to the|at|] {other}[,| and| with|;] {the} {a} [on the|to the|at|] {side}"
  - "{across_turned}"
  - "{across_turned}"
  - "{across_turned}"
# The other thing comes first. These are harder to learn, and so are drawn more often than people write them.
across_turned:
  - "{the} {b} [with|and|that has|having|plus|, with] {the} {a} [to|on|at|off to] [its|its|his|her|their] {other_way}"
  - "{the} {b}[,| and|, and| with|;] [to|on|at] [its|their] {other_way}[|,] {the} {a}"
  - "{the} {b}[,| and|, and| with|;] {side_of} [it|that|them|this][|,] {the} {a}"
  - "{the} {b} [with|and|that has] {the} {a} {side_of} [it|them|that]"
comes: [is, there is, there is, "[there's|we see|you can see|I see|we have|one finds|there sits]", "[sits|stands|lies|appears|comes]", ":", ","]
other_way: ["{side}", "{side}", "{side} [side|hand side]"]
across_clause:
  - "{the} {a} {stands} {side_of} {the} {b}"
  - "{the} {a} {stands} {side_of} {the} {b}"
  - &sideways_first "{side_of} {the} {b} {comes} {the} {a}"
  - *sideways_first
  - *sideways_first
  - *sideways_first
  - *sideways_first
  - *sideways_first
  - *sideways_first
  - "[just|directly|somewhere|over|a little] {side_of} {the} {b} {comes} {the} {a}"
  - "{the} {b} has {the} {a} [to|on|at] its {other_way}"
  - "{the} {b} [has|has got|keeps] {the} {a} {standing} [to|on|at] its {other_way}"
  - "[there is|there's|here is] {across_turned}"
  - "{the} {a} {stands} [on|to|at] the {b}'s {other_way}"
  - "{the} {a} is on the {side}[,| and| while| whereas|, but] {the} {b} [is|] on the {other}"
  - "[on the|to the|at|] {side}[| is|:|,] {the} {a}[,| and|;] [on the|to the|at|] {other}[| is|:|,] {the} {b}"
  - "[compared to|compared with|relative to|seen from|next to|beside] {the} {b}, {the} {a} is [on the|to the|further|more to the] {side}"
  - "{the} {a} is [on the|to the|] {side} [relative to|compared to|with respect to] {the} {b}"
  - "from {side} to {other}[:|,] {the} {a}[,| and|, then| and then] {the} {b}"

# `side` is one of the words under `higher` or `lower`.
higher: [above, above, above, over, higher than, on top of, "[higher up than|further up than|up above|high above|atop|overhead of|north of]"]
lower: [below, below, under, beneath, underneath, lower than, "[lower down than|further down than|down below|at the foot of|south of]"]
upright_claim:
  - "{the} {a} {standing} {side} {the} {b}"
  - "{the} {a} {standing} {side} {the} {b}"
  - "{the} {a} {standing} {side} {the} {b}"
  - "{the} {b} [with|that has|and] {the} {a} {standing} {side} [it|it|them|that]"
  - "{the} {b}[,| and|, and| with|;] {side} [it|that|them][|,] {the} {a}"
  - "{the} {a} [at the|on the|near the|] {end}[,| and| with] {the} {b} [at the|on the|near the|] {other_end}"
upright_clause:
  - "{the} {a} {stands} {side} {the} {b}"
  - "{the} {a} {stands} {side} {the} {b} [|{in_photo}]"
  - "{side} {the} {b} {comes} {the} {a}"
  - "[just|directly|somewhere|] {side} {the} {b} {comes} {the} {a}"
  - "[there is|there's] {the} {b}[,| and|, and] {side} it [|is|there is] {the} {a}"
  - "{the} {b} has {the} {a} {side} it"
  - "{the} {a} is [{height}|nearer the {end}|closer to the {end}] [|in {frame}] than {the} {b}"

near: [next to, near, beside, close to, by, "[alongside|right next to|adjacent to|at the side of|touching|together with]"]
far: [far from, far away from, away from, "[a long way from|apart from|at a distance from|nowhere near]"]
distance_claim: ["{the} {a} {standing} {side} {the} {b}"]
distance_clause: ["{the} {a} {stands} {side} {the} {b}"]

# A part of the photo.
at_left: &at_side
  - "on the {side}"
  - "on the {side}"
  - "[to|at|in|towards|toward|over on|off to] the {side}"
  - "[on|at|in|to] the {side} [side|half|part|hand side] [|of {frame}]"
  - "[on|at|to] the {side} of {frame}"
  - "[on|at|] {side} [|side]"
at_right: *at_side
at_top: &at_end
  - "[at|on|near|towards|in] the {side} [|of {frame}]"
  - "in the [{half}|{side}] [half|part|portion] [|of {frame}]"
  - "[at|on|] {side}"
  - "[{way} {low}|{low} {way}|{height} {way}] [|in {frame}]"
at_bottom: *at_end
at_middle: ["in the [middle|center|centre] [|of {frame}]", "[at the|in|at|] [middle|center|centre]", "[centered|centred|dead center|mid frame]"]
at_corner: ["[in|at|on] the [{end}|{half}] {side} [|corner] [|of {frame}]", "[{end}|{half}] {side} [|corner]", "{side} {end} [|corner]"]
spot_claim: ["{the} {a} {standing} {spot}"]
spot_clause: ["{the} {a} {stands} {spot}", "{spot}[|,] [is|there is|we see|stands] {the} {a}"]
spots_claim: ["{n} {things} {standing} {spot}"]
spots_clause: ["{n} {things} are {spot}", "{spot}[|,] there are {n} {things}"]

# `things` and `is` agree with `n`.
count_claim:
  - "{n} {things}"
  - "{n} {things}"
  - "{n} {things}"
  - "[exactly|just|only|precisely|a total of|a count of|in all] {n} {things}"
  - "{n} {things} [in total|in all|altogether|together|total|only|exactly|, no more]"
  - "{many}"
  - "{many}"
  - "{n} {things} [standing|sitting|lying|seen] [together|around|outside|nearby|side by side|there|in a row]"
  - "{n} [different|separate|individual|distinct|visible] {things}"
count_clause:
  - "{n} {things} {noticed} [|{in_photo}]"
  - "{n} {things} {is} {in_photo}"
  - "the [number|count|total|amount] of {plural} [|{in_photo}] [is|equals|comes to] {n}"
  - "[I|we|you can] count {n} {things}"
  - "{plural}[:|,| x| =] {n}"
  - "there {is} [exactly|only|just|] {n} {things}"
noticed: ["{is} [visible|shown|pictured|present]", "can be [seen|counted|spotted|clearly seen]"]
many_1: ["[a single|a lone|one single|a solitary|just one|only one|exactly one|a sole|one lone|a lonely] {a}", "a {a} [alone|on its own|by itself|all alone]"]
many_2: ["[a pair of|a couple of|a duo of|both|a pair of] {plural}"]
many_3: ["[a trio of|a group of three|a set of three] {plural}"]
many_n: ["a [group|set|row|line|collection|bunch] of {n} {plural}"]
several: ["[several|some|multiple|a few|a number of|more than one of the|a group of|various|a bunch of] {plural}"]
crowd: ["[many|lots of|a lot of|a crowd of|numerous|plenty of|loads of|a large group of|a herd of] {plural}"]
few: ["[few|only a few|one or two|just a few|not many] {plural}"]
amount_claim: ["{amount}"]
amount_clause: ["{amount} [can be seen|{in_photo}]"]
bound_claim: ["{bound} {n} {things}"]
bound_clause: ["there {is} {bound} {n} {things} [|{in_photo}]"]
over: [more than, over]
under: [fewer than, less than, under]
counts_claim: ["{n} {things} [and|with|plus|,|and] {m} {others}", "{m} {others} [and|with] {n} {things}"]
counts_clause: ["there {is} {n} {things} and {m} {others}"]
more_claim: ["{more} {plural} than {other_plural}"]
more_clause: ["there are {more} {plural} than {other_plural}"]

larger: [bigger, larger]
smaller: [smaller, tinier]
large: [big, large, huge, "[giant|close-up]"]
small: [small, tiny, little, "[distant|faraway]"]
larger_claim: ["{the} {a} [|that is|that looks] {side} than {the} {b}"]
larger_clause: ["{the} {a} [is|looks|appears|seems] [|much] {side} than {the} {b}"]
size_claim: ["a {side} {a}"]
size_clause: ["the {a} [is|looks|appears] {side}"]

coloured: ["{colour} {a}", "{colour} {a}", "{colour}[-| ][colored|coloured] {a}", "{a} [in|that is|painted] {colour}"]
dressed: ["{a} [in|wearing|dressed in] {colour}", "{a} [in|wearing|with] [a|the|] {colour} [shirt|top|outfit]", "{a} in {colour} clothes"]
colour_claim: ["{the} {described}"]
colour_clause: ["[there is|I see|we can see] a {described}"]

presence_claim: ["a {a}", "a {a}", "a {a} [and|with|as well as|along with|plus] a {b}", "a {b} [and|with|together with] a {a}", "both a {a} and a {b}"]
presence_clause: ["a {a} [can be seen|is visible|is present] [|{in_photo}]", "there is at least one {a} [|{in_photo}]"]
lacking: ["[with no|without|without any|but no|and no|with zero|free of|with not any] {plural}", "[without a|but not a|without a single|with no|minus the|but without a|and not one] {a}"]
absence_claim:
  - "[no|not a single|not one] {a}"
  - "a {b} {lacking}"
  - "a {b} {lacking}"
absence_clause:
  - "[no|zero|without] {plural}"
  - "[a|an empty|] {scene} {lacking}"
  - "[a|] {scene} {lacking} [|in it|in sight|around|anywhere]"
  - "[a|] [photo|picture|image|scene] {lacking}"
  - "there [are no|aren't any|are not any] {plural} [|{in_photo}]"
  - "there [is no|isn't a|is not a] {a} [|{in_photo}]"
  - "no {plural} [are visible|are present|can be seen|can be found]"
  - "[the|this] [photo|picture|{scene}] [does not|doesn't] [show|have|contain|include] [any {plural}|a {a}]"
  - "[the|this] [photo|picture|{scene}] [has no|lacks|shows no|contains no|is empty of] {plural}"

# Referring phrases. `word` goes before a noun or alone, and `spot` after it.
phrase:
  - "{word} {a}"
  - "{word} {a}"
  - "{word} {a}"
  - "the {word} {a}"
  - "{a} {word}"
  - "{a} {spot}"
  - "{a} {spot}"
  - "[the|the|a] {a} {standing} {spot}"
  - "[the|a] {a} {standing} {spot}"
bare_phrase: ["{word}", "{word} one", "the {word} one", "[one|the one|thing] {spot}", "{spot}"]
named_phrase: ["{a}", "{a}", "the {a}", "a {a}"]
related_phrase: ["[the|a|] {a} {standing} {side} [the|a|] {b}"]
extreme_left: &extreme
  - "{side}"
  - "{side}"
  - "{side}"
  - "{side}"
  - "[far {side}|{side}most|{side} most|very {side}|furthest {side}|farthest {side}|{side} side|{side} hand]"
extreme_right: *extreme
extreme_top: ["top", "top", "[upper|topmost|highest|uppermost|higher|very top]"]
extreme_bottom: ["bottom", "bottom", "[lower|lowest|bottommost|very bottom]"]
extreme_middle: [middle, middle, center, "[centre|central|mid]"]
extreme_corner: ["[{end}|{half}] {side}", "{side} {end}"]
extreme_front: [front, closest, nearest, "[closer|foreground|near|frontmost|nearer|close|forefront]"]
extreme_back: [back, "[farthest|furthest]", "[background|rear|far|distant|farther|further]"]
extreme_largest: [big, bigger, biggest, "[large|larger|largest]", "[main|whole|full|huge]"]
extreme_smallest: [small, smaller, smallest, little, "[tiny|tiniest|littlest]"]
extreme_tallest: [tall, taller, tallest]
extreme_shortest: [short, shorter, shortest]
extreme_partial: [partial, "[cut off|cropped|half|barely visible|partly visible]"]
far_side: ["[on the|at the|to the|on|] far {side}", "[furthest|farthest|all the way|most] [to the|on the|] {side}", "[on|at] the [{side} edge|{side} end|very {side}]"]
at_front: ["in [the|] front", "in the foreground", "[closest|nearest|closer] [to us|to the camera|to you|to camera|to the viewer|]", "up front"]
at_back: ["in [the|] back", "in the [background|distance|rear]", "[farthest|furthest] [away|from us|from the camera|back]", "behind"]
at_largest: ["looking [bigger|the biggest|the largest|larger]"]
at_smallest: ["looking [smaller|the smallest]"]
at_tallest: ["looking [taller|the tallest]"]
at_shortest: ["looking [shorter|the shortest]"]
at_partial: ["[cut off|at the edge|on the edge|partly out of {frame}|that is only partly visible|half out of frame]"]
ordinal_phrase: ["[the|] {nth} {a} from [the|] {side}", "[the|] {a} {nth} from [the|] {side}", "{nth} [one|] from [the|] {side}", "{nth} {a} [on|on the|] {side}", "{nth} {side} {a}"]
peer_phrase: ["[the|a|] {a} {standing} {side} [the other|another|other] [{a}|one]"]

# Questions.
ask_count:
  - "how many {plural} [are there|are there|do you see|can you see|can be seen|are visible|are shown|are pictured|are present|] [|{in_photo}]"
  - "how many {plural} are {in_photo}"
  - "[what is the number of|count the|number of] {plural}"
ask_count_is: ["are there {n} {plural} [|{in_photo}]", "[do|can] you see {n} {plural}"]
ask_presence:
  - "is there a {a} [|{in_photo}]"
  - "are there [any|] {plural} [|{in_photo}]"
  - "[do|can] you see [a {a}|any {plural}]"
  - "does [the|this] [photo|picture|image] [show|have|contain] a {a}"
  - "is a {a} [visible|shown|present|{in_photo}]"
ask_side: ["[which|what] side [|of {frame}] is the {a} [on|]", "on [which|what] side is the {a}", "is the {a} on the [left or right|left or the right|right or left]"]
ask_relation: ["is the {a} {side} the {b}", "is there a {a} {side} [a|the] {b}"]
ask_neighbour: ["what is [|there|that] {side} the {b}", "[what|which] [object|thing] is {side} the {b}"]
ask_spot: ["what is [|there|that] {spot}", "[what|which] [object|thing] is {spot}"]
ask_larger: ["is the {a} {side} than the {b}"]
ask_colour: ["what [color|colour] is [the|this|that] {a}", "what is the [color|colour] of the {a}"]
ask_clothes: ["what [color|colour] is the {a} wearing", "what [color|colour] is the {a}'s [shirt|top|outfit]"]
ask_scene: ["where [is this|was this taken|was this photo taken|is this scene]", "what [kind of place|place|setting] is this"]
