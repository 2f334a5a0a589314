# Each rule lists its wordings. `[a|b]` is a choice, and `{name}` is a slot or another rule. `{more}` marks a wording that says
# more than boxes can show.
#
# A statement is made of parts, each a noun phrase (`{part}_claim`) or a clause (`{part}_clause`), in a frame.
framed:
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "[a|the||any|one] {photo} {showing} {claim}"
  - "[all|any|my|the|||our|those] {photos} {showing_many} {claim}"
  - "{request} {claim} [|||please|for me]"
  - "{request} [a|the|any] {photo} {showing} {claim}"
  - "{request} [all|all the|my|the||every one of the] {photos} {showing_many} {claim}"
  - "{witness} {claim} [|{in_photo}]"
  - "[this|the|it is a|this is a|that] {photo} {shows} {claim}"
  - "[it|which|that|one that|something that] {shows} {claim}"
  - "[which|what] {photos} [have|show|contain|include|feature] {claim}[|?]"
  - "[it|the photo|the picture|they] [must|should|has to|needs to|ought to] [have|show|contain|include] {claim}"
  - "{claim} {in_photo}"
  - "{claim} [photo|photos|pictures|pic|pics|images]"
  - "{in_photo}[,|:|] {claim}"
  - "[there {is}|there {is}|there's|here {is}|this is|that's|it's|there appears to be|there must be] {claim} [|{in_photo}]"
  - "[with|containing|showing|has|contains|featuring|including|subject:|contents:|wanted:|query:|must have] {claim}"
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "[anything|everything|something|whatever|any|stuff|all] [with|showing|featuring|that has|that shows|you have with|I've got with|you've got of|there is of] {claim} [|{in_photo}|{in_album}]"
  - "[do I have|do we have|have I got|are there|got|can you find|is there anything like] [any|some|] {photos} {showing_many} {claim} [|{in_photo}|in them|{in_album}][?|]"
  - "[is there|do I have|where is|where's|which is|I took|I remember|there was|I once took|I'm sure there is|I'm thinking of] [a|the|that] {photo} {showing} {claim} [|{in_photo}|{in_album}][?|]"
  - "[which|what] [of my|of these|of the|] {photos} [have|show|has|have got|came out with] {claim} [|in them|in it|{in_photo}][?|]"
  - "[every|each|any|whichever|whatever] {photo} {showing} {claim} [|{in_photo}|will do|is fine|works]"
  - "{claim}[,| -|:] [that's what I want|that's all|is what I'm after|is all I need|any will do|anywhere will do|thanks|if you can|if there is any|got any?|any photos?|can you find that?|please and thank you|in any photo]"
  - "[I|we|someone|somebody|they] [photographed|captured|pictured|got a shot of|took a picture of|have a photo of] {claim}"
  - "[search|go through|check|scan|look through|filter] [my photos|the album|my library|my camera roll|the gallery|everything] for {claim}"
photo: ["[photo|picture|image]", "[photo|picture|image]", "[shot|snap|print|slide|exposure|thumbnail|snapshot|photograph|view|scene|pic|frame|still|capture|composition]"]
photos: ["[photos|pictures|images]", "[photos|pictures|images]", "[shots|snaps|prints|results|hits|thumbnails|snapshots|photographs|pics|scenes|frames|files|ones|examples]"]
showing: ["[of|of|with|with|showing]", "[featuring|containing|depicting|including|picturing|displaying|having|capturing]", "[that|which] {shows}", "[in which|where] [there {is}|you see|we find|one can see]"]
showing_many: ["[of|of|with|with|showing]", "[featuring|containing|depicting|including|having]", "[that|which] [have|show|contain|include|feature]", "[in which|where] [there {is}|you can see|I see]"]
shows: ["[shows|has|contains]", "[features|happens to have|happens to show|has in it|gives us|manages to catch|got|caught|involves|has a view of|depicts|includes|displays|captures|presents|holds|reveals|portrays|consists of|is of|has got]"]
request: ["[find|show me|show|search for|looking for|get me|give me]", "[I want|I'm trying to find|help me find|hunting for|searching for|I'm hoping for|can I see|can I get|could you find me|would you pull up|got|have I got|have you got|do you have|grab|track down|look for|look up|surface|display|just want|need|want|gimme|keep only|narrow it down to|where's|where did I photograph|did I ever photograph|I only want|all I need is|hey, find me|I need|I'd like|I am looking for|I'm after|please find|can you find|could you show me|fetch|list|locate|pull up|bring up|retrieve|select|pick out|let me see|where is|do I have|dig up|return|filter for]"]
witness: ["[I|we|you|one] [see|can see|notice|spot|find|observe|can make out|can spot|get|will see|should see|can find]", "[here we have|we have|we've got|the camera caught|I shot|I took|I snapped|look,|note|behold]"]
in_photo:
  - "in [the|this|the same|one] {photo}"
  - "[here|in view|visible|in sight|pictured|shown|on show|present|in it|on camera|in frame|in shot|on screen|on display|to be seen|anywhere|somewhere]"
  - "[anywhere|somewhere|visible|present|appearing|seen] in {frame}"
  - "[in there|in the mix|in them|somewhere in it|within the {photo}|inside the {photo}|across the {photo}|in the whole {photo}|at once|showing|in evidence]"
in_album: ["[in|from|among] [my|the|our] [album|library|gallery|collection|camera roll|photos|archive|folder]"]
where:
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "{claim}"
  - "[a|the|] {photo} [where|in which] {claim}"
  - "[|all|{request}] {photos} [where|in which|such that] {claim}"
  - "{in_photo}, {claim}"
  - "[note that|I think|it seems|clearly|make sure|I remember that|it looks like] {claim}"
  - "{claim}"
  - "{claim}"
  - "[do I have|are there|got|can you find] [any|] {photos} [where|in which] {claim}[?|]"
  - "[the one|that one|the ones|anything|any {photo}|every {photo}|that {photo}] [where|in which|when] {claim}"
  - "[in|on] which {photos} [is it true that|would you say] {claim}[?|]"
  - "{request} [the|a|that|any] {photo} [where|in which] {claim}"
  - "[I want it so that|it has to be that|the main thing is that|all I know is that|as long as|provided] {claim}"
and:
  - "and"
  - "and"
  - "and"
  - "and"
  - ","
  - ","
  - "with"
  - "[plus|in the same shot as|sharing the frame with|in the same photo as|pictured with|shown together with|appearing with|turning up with|in combination with|paired with|combined with|in company with|, together with|and, with it,|and in addition|, and somewhere also|, not forgetting|at the same time as|as well as|along with|together with|&|+|and also|;|, and|, plus|accompanied by|in addition to|and at the same time|, also|but also|and then|, as well as]"
  - "and"
  - "and"
then: ["and", ",", "[but|so long as|as long as|, provided|, only|, except|, just|, though|, but please|, and make sure|, as long as|provided that|on condition that|, but|;|.|, and|while|yet|, however|, although|-|whereas|:]"]
only: ["", "", "[only|just|only|just|merely|nothing but|but|simply|except]"]
the: [a, a, a, a, a, the, the, "", "", "[some|this|that|my|any|a]"]
stands: ["{is}", "{is}", "{is}", "{is}", "[sits|turns up|comes up|happens to be|turns out to be|needs to be|has to be|goes|belongs|lands|was photographed|has ended up|keeps|stands|lies|appears|rests|stays|waits|shows up|features|falls|ends up|remains]", "[{is}|can be|was|has been|should be|must be] [seen|found|located|placed|positioned|situated|shown|pictured|spotted|visible|set|put|framed|caught|captured]"]
standing: ["", "", "", "", "", "", "[standing|lying|off|just off|turning up|showing up|ending up|photographed|caught|kept|being|tucked|anywhere|situated just|that's|well|sitting|placed|located|positioned|seen|just|directly|somewhere|over|situated|appearing|visible|shown|set|slightly|a bit|way|clearly]", "[that|which|who] {stands}", "", "[flying|walking|running|sleeping|eating|playing|swimming|jumping|smiling|hanging|grazing|posing|driving] {more}"]
frame: ["the {photo}"]
noticed: ["{is} [visible|shown|pictured|present|there|here|included|depicted|around|featured|captured]", "[can|may|should] be [seen|spotted|found|clearly seen|made out|observed|noticed]", "[appears|turns up|turn up|made it in|made it into the {photo}|is in there|got into the {photo}|has to be in it|must be there|comes into view|appear|shows up|show up|features|exists|made the shot]"]

# So many things. `a` and `plural` are the noun, `things` and `is` agree with the number `n`, and `m` is a second number.
any_of: ["{the} {a}", "{the} {a}", "{the} {a}", "{the} {a}", "{the} {a}", "{the} {a}", "{the} {a}", "{plural}", "{plural}", "[at least one {a}|one or more {plural}|any {plural}|the {plural}|any number of {plural}|some kind of {a}|a {a} or two]"]
exactly:
  - "{n} {things}"
  - "{n} {things}"
  - "{n} {things}"
  - "{n} {things}"
  - "[exactly|just|only|precisely|exactly] {n} {things}"
  - "[a total of|a count of|in all|in total|the|these|a grand total of|no more and no less than|no more or fewer than|a tally of] {n} {things}"
  - "{n} {things} [in total|in all|all told|together|total|only|exactly|, no more|precisely|, no more and no less|overall|and no more|(exactly)]"
  - "{n} [different|separate|individual|distinct|visible] {things}"
  - "[{plural}: {n}|{a} x {n}|{n} x {a}|{a} count {n}|{plural} = {n}|{plural} ({n})|{plural} numbering {n}|number of {plural}: {n}|{plural} totalling {n}]"
  - "{n} {things}"
  - "{n} {things}"
  - "[the|] {plural}[,|:| -] [|exactly|just|precisely|only] {n} [of them|of them|in number|in all|to be exact|and no more|of those]"
  - "{n} {things}[,| -|] [altogether|all in all|to be exact|to be precise|on the dot|no more, no less|not more, not less|not one more or less|and only {n}|and that's it|and not one more|neither more nor fewer|and exactly that many|, that exact number|all counted]"
  - "[specifically|strictly|altogether|all|an exact count of|a headcount of|no more, no fewer than|neither more nor less than|{n} and only|a total of exactly|just the|all told] {n} {things}"
  - "[a|the|] {a} [count|total|tally|number] [of|=|at|equal to|of exactly|:] {n}"
exactly_1: ["[a single|a lone|one single|a solitary|just one|only one|exactly one|a sole|one lone|single|one and only one|only a single|the only] {a}", "[a|one] {a} [alone|on its own|by itself|all alone|by themselves|and no other|solo]", "{exactly}", "{exactly}", "{exactly}"]
exactly_2: ["[a pair of|a couple of|a duo of|both|a pair of|pair of|twin] {plural}", "{exactly}", "{exactly}", "{exactly}", "{exactly}"]
exactly_3: ["[a trio of|a group of three|a set of three|a threesome of] {plural}", "{exactly_n}", "{exactly}", "{exactly}", "{exactly}"]
exactly_6: ["half a dozen {plural}", "{exactly_n}", "{exactly_n}", "{exactly_n}", "{exactly_n}", "{exactly_n}"]
exactly_12: ["a dozen {plural}", "{exactly_n}"]
exactly_n: ["[a|] [group|set|row|line|collection|bunch|team|party] of {n} {plural}", "{exactly}", "{exactly}", "{exactly}", "{exactly}", "{exactly}"]
# Here `m` is the number just outside the bound.
at_least:
  - "at least {n} {things}"
  - "at least {n} {things}"
  - "{n} or more {plural}"
  - "more than {m} {others}"
  - "[over|above|upwards of|in excess of|greater than|>|beyond] {m} {others}"
  - "[no fewer than|no less than|not less than|not fewer than|a minimum of|minimum|min|>=|at minimum|at the very least|never fewer than] {n} {things}"
  - "{n} {things} [or more|at least|and up|and more|at minimum|minimum|or over|, maybe more|, if not more|as a minimum|or even more|at the least|upwards]"
  - "[{n}+|{n} plus|{n} and more] {plural}"
  - "at least {n} {things}"
  - "[the|] {plural}[,|:| -] [at least {n}|{n} or more|{n} at least|{n} minimum|more than {m}|no fewer than {n}|{n} and up|a minimum of {n}|{n} at the very least|{n}+] [|of them]"
  - "[the|] {plural}[,|:| -] {n} of them [or more|at least|at a minimum|if not more|or over]"
  - "{n} {things}[,|] [at the very least|at a minimum|possibly more|or any higher number|and upwards|or higher|or above|, could be more|, more is fine|, no fewer|, no less|or more than that|bare minimum]"
  - "[a|the|] {a} [count|total|number] [of at least {n}|of {n} or more|of {n} or higher|above {m}|over {m}|>= {n}|from {n} up]"
  - "[{n} or more than {n}|{n}-plus|{n} or above|anything from {n} up|groups of {n} or more|a group of at least {n}|{n}, maybe more,] {plural}"
at_most:
  - "at most {n} {things}"
  - "at most {n} {things}"
  - "{n} or [fewer|less] {plural}"
  - "[fewer|less] than {m} {others}"
  - "[under|below|<|not as much as] {m} {others}"
  - "[no more than|not more than|up to|a maximum of|maximum|max|<=|not over|never more than] {n} {things}"
  - "{n} {things} [or fewer|or less|at most|at the most|maximum|max|tops|or under|, maybe fewer|at best]"
  - "at most {n} {things}"
  - "[the|] {plural}[,|:| -] [at most {n}|{n} or fewer|{n} at most|{n} max|fewer than {m}|no more than {n}|up to {n}|a maximum of {n}|{n} at the very most|not over {n}] [|of them]"
  - "[the|] {plural}[,|:| -] {n} of them [or fewer|at most|tops|or less|at the outside]"
  - "{n} {things}[,|] [at the very most|at a maximum|possibly fewer|or any lower number|or lower|or below|, could be fewer|, fewer is fine|is the limit|as the upper limit]"
  - "[a|the|] {a} [count|total|number] [of at most {n}|of {n} or fewer|of {n} or lower|below {m}|under {m}|<= {n}|capped at {n}]"
  - "[a limit of|limited to|no greater than|not exceeding|nothing over|anything up to|at the most|at the very most] {n} {things}"
between: ["[between {n} and|from {n} to|{n} to|{n} -] {m} {others}"]
one_or_next: ["{n} or {m} {others}", "{n} or {m} {others}", "{between}"]
some: ["[some|multiple|more than one of the|various|a number of] {plural}"]
several: ["[several|a few|a group of|group of|a bunch of|a handful of|a set of|a row of|a collection of|a cluster of] {plural}"]
crowd: ["[many|lots of|a lot of|a crowd of|numerous|plenty of|loads of|a large group of|a herd of|a flock of|tons of|dozens of|countless|a great many|full of] {plural}"]
few: ["[only a few|just a few|not many|very few] {plural}"]
thing_claim: ["{counted}"]
thing_clause:
  - "{counted} {noticed} [|{in_photo}]"
  - "{counted} {is} {in_photo}"
  - "there {is} {counted} [|{in_photo}]"
  - "{witness} {counted}"
  - "{counted} [should|must|has to|have to|needs to|ought to] [be|appear|show up] {in_photo}"
  - "[it|there] [needs to|has to|should|must|ought to] [be|have|include|show] {counted}"
count_clause:
  - "the [number|count|total|amount|quantity|tally] of {plural} [|{in_photo}] [is|equals|comes to|amounts to|is exactly|adds up to] {n}"
  - "[I|we|you can] count {n} {things}"
  - "[the|] {plural} [number|total|add up to|come to|amount to|make] [||a total of|exactly|just] {n}"
  - "{thing_clause}"
  - "{thing_clause}"
  - "{thing_clause}"
  - "[I|we] [counted|tallied|make it|get a count of|can count|numbered] [|exactly|just] {n} {things} [|altogether|in all]"
  - "[if you count|count|counting] the {plural}[,| and] [you get|there are|it comes to|you should get] [|exactly] {n}"
  - "[as for|of] {plural}, there [are|should be|must be] [|exactly|just] {n}"
  - "{thing_clause}"
either: ["{the} {a} or {the} {b}", "{plural} or {other_plural}", "either {the} {a} or {the} {b}", "{a} [/|and/or|or else] {b}"]
more_claim: ["more {plural} than {other_plural}", "[fewer|less] {other_plural} than {plural}"]
more_clause: ["there are {more_claim}", "[the|] {plural} outnumber [the|] {other_plural}"]

# What is not there. `none` is a noun or several, and `nones` their plurals. `lacking` follows another part.
absent_claim:
  - "no {nones}"
  - "no {nones}"
  - "no {none}"
  - "without [|any] {nones}"
  - "[zero|0|not any|absolutely no|definitely no|free of|none of the|devoid of|the absence of|an absence of|a lack of|anything but|anything without|nothing with|anything except|everything but|excluding|not] {nones}"
  - "[not a single|not one|without a|not a|never a|not even one|no sign of a|no trace of a|without a single|nothing like a] {none}"
  - "[no {nones}|no {none}|not one {none}] [at all|whatsoever|{in_photo}|{in_photo}|allowed|around|please|in the way|nearby]"
  - "{none}[-| ]free"
  - "no {nones}"
  - "[no|none with|none that have|not the ones with|never|nothing showing|strictly no|please no|minus any|not interested in|no trace of|not a hint of|not a glimpse of|zero sign of] {nones} [||wanted|needed|please|this time|of any kind|whatever]"
  - "{nones}[:|,| -] [none|zero|no|none at all|not one|no thanks|not wanted]"
absent_clause:
  - "there [are no|aren't any|are not any|are zero|must be no|should be no|can't be any|were no] {nones} [|{in_photo}]"
  - "there [is no|isn't a|is not a|isn't any|is not one|is not a single|'s no|must not be a] {none} [|{in_photo}]"
  - "no {nones} [are visible|are present|can be seen|can be found|appear|are around|are there|show up|exist]"
  - "[the|this|a] {photo} [does not|doesn't|must not|should not|won't] [show|have|contain|include|feature] [any {nones}|a {none}]"
  - "[the|this|a] {photo} [has no|lacks|shows no|contains no|is empty of|is free of|is without|excludes|omits|leaves out] {nones}"
  - "[I|we|you] [see no|don't see any|can't see any|cannot find any|do not want|don't want any|want no|won't find] {nones}"
  - "[|the|all] {nones} [are absent|are missing|are nowhere to be seen|are not there|are not visible|aren't present|are excluded|are gone|do not appear|are out of the picture|are not allowed|absent|missing|excluded]"
  - "[the|a|any] {none} [is absent|is missing|is nowhere to be seen|is not there|is not visible|isn't in it|does not appear|is nowhere in sight|is left out]"
  - "[exclude|leave out|skip|avoid|omit|ignore those with|drop those with|filter out] {nones}"
  - "[|the|any] {nones} [stay|are kept|should stay|must stay|should be|must be|have to be|remain|were left|are left] [out|out of it|out of {frame}|out of sight|out of view|absent|off camera|away]"
  - "[|the|any] {nones} [shouldn't|should not|must not|mustn't|can't|cannot|don't|never|may not] [be|be seen|appear|show up|feature|be visible|turn up] [{in_photo}|{in_photo}|at all]"
  - "[spare me|forget|forget about|lose|ditch|cut|drop|remove|get rid of|rule out|weed out|hide|don't show|don't include|do not show me|never mind those with|skip anything with|throw out any with|steer clear of|I can do without|I'm not after] [the|any|] {nones}"
  - "[leave|keep|filter|cut|take] [the|any|all|] {nones} [out|out of it|out of {frame}|away]"
  - "[it|that|they] [has no|have no|hasn't got any|doesn't have any|doesn't contain|has zero|is clear of|doesn't show any|shouldn't have any|can't have] {nones} [|in it|{in_photo}]"
  - "[|the] {nones} [are nowhere in sight|are nowhere|aren't in it|aren't there|are lacking|are unwanted|are a no|aren't wanted|are off limits|are nowhere to be found|didn't make it in]"
lacking:
  - "[with no|without|without any|but no|and no|, no|with no|without] {nones} [|||{in_photo}]"
  - "[with no|without|without any|but no|and no|, no|with no|without] {nones} [|||at all|around|nearby|in it]"
  - "[without a|but not a|with no|but without a|and no|but no|no|without|not] {none} [|||{in_photo}]"
  - "[with zero|free of|with not any|free from|devoid of|empty of|lacking|lacking any|excluding|except|minus|sans|but not|not|and not|but without|and without|and zero|but never|yet no|though no|w/o|clear of|missing|that has no|that lacks|having no|in the absence of|away from any|but none of the|and absolutely no|where there are no|containing no|showing no|, not|unaccompanied by] {nones}"
  - "[without a single|minus the|and not one|but not a single|and not a|with not a|lacking a|missing a|and never a|, not a|but no sign of a|with no trace of a|rather than a|instead of a|that doesn't have a] {none}"
  - "{then} {absent_clause}"
  - "{then} {absent_claim}"
  - "[,|] [but|and|just|only] [skip|exclude|leave out|not] [the ones|any|those|anything|{photos}] [with|that have|showing|that also show|containing] {nones}"
  - "[,|] [unless there are|except where there are|but only if there are no|only where there are no|but not if there are|as long as there aren't any|when there are no|if there are no] {nones} [|{in_photo}]"
  - "[,|] [with|and|but|] {nones} [excluded|left out|kept out|not included|nowhere in sight|out of {frame}|absent|not wanted]"
  - "[with no|without|without any|but no|and no] {nones}"
nor: ["or", "or", "[nor|, nor|or any|and no|, no|, or]"]
# `nobody` and `empty` are words that stand for the people who are not there.
nobody_claim: ["{nobody} [|{in_photo}|around|there|about|at all]"]
nobody_clause: ["{nobody} [is|can be seen|appears] [|{in_photo}|around|there]", "there is {nobody} [|{in_photo}|around|there]"]
nobody_lacking: ["[with|and|but|,] {nobody} [|{in_photo}|around|in it|on it|there|nearby]", "without {anybody} [|{in_photo}|around|in it|there]", "{then} {nobody_clause}"]
empty_claim: ["[a|the|] {empty} {a}", "[a|the|] {empty} {a}", "{empty} {plural}", "[a|the] {a} [that is|,|is] {empty}"]
crowd_claim: ["[a|the||a big|a large|a huge] {crowd}"]

# One thing, `these`, is to one `side` of another, `those`. `other` is the opposite side.
side_of:
  - "to the {side} of"
  - "to the {side} of"
  - "on the {side} of"
  - "{side} of"
  - "[on|to|at] the {side} [side|hand side] of"
  - "[on|to] the {side}-hand side of"
  - "[at|towards|toward|off to|over to|away to|out to] the {side} of"
  - "[further|farther|more to the|further to the|more] {side} than"
  - "[{side} from|to the {side} from|{side} to|{side}ward of|immediately {side} of|to {side} of|on {side} of]"
  - "to the {side} of"
  - "[in the space|in the area|on the ground|in a spot|one place|a bit|anywhere|just off] [to the|] {side} of"
  - "[further|farther] [to the|over to the|] {side} [in {frame}|] than"
across_claim:
  - "{these} {standing} {side_of} {those}"
  - "{these} {standing} {side_of} {those}"
  - "{these} {standing} {side_of} {those}"
  - "{these} {standing} {side_of} {those}"
  - "{these} [on the|to the|at|at the|] {side}[,| and|, and| with|;] {those} [on the|to the|at|at the|] {other}"
  - "{those} [on the|to the|at|] {other}[,| and| with|;] {these} [on the|to the|at|] {side}"
  - "{these} {standing} [to|on|at] {those}'s {other_way}"
  - "{these} [next to|beside|by|near] {those}[,|] [on|to] [its|the|their] {other_way}"
  - "{across_turned}"
  - "{across_turned}"
  - "{across_turned}"
  - "{across_turned}"
  - "{these} {standing} {side_of} {those}"
  - "{these} [which|that] [occupies|takes up|takes|fills|holds] the [space|spot|area|place|position] [to the|] {side} of {those}"
  - "{these} and {those} [side by side|next to each other|together|in a row], [with|] the [first one|former] [on the|to the] {side}"
  - "[{side}|{side} side|on the {side}][:|,| =] {these}[,|;| /] [{other}|{other} side|on the {other}][:|,| =] {those}"
  - "{across_turned}"
# The other thing comes first. These are harder to learn, and so are drawn more often than people write them.
across_turned:
  - "{those} [with|and|that has|having|plus|, with|which has|accompanied by|joined by] {these} {standing} [to|on|at|off to|towards] {its} {other_way}"
  - "{those}[,| and|, and| with|;|.] [to|on|at|off to] {its} {other_way}[|,| is| there is] {these}"
  - "{those}[,| and|, and| with|;] {side_of} [it|that|them|this|which|him|her][|,| is] {these}"
  - "{those} [with|and|that has|,] {these} {standing} {side_of} [it|them|that|him|her]"
  - "{those} [to|on|at] whose {other_way} {comes} {these}"
  - "{side_of} {those}[,|:|] {these}"
  - "{those}[,|] [flanked|bordered|accompanied|joined|neighboured] [on the|on {its}|to the|to {its}] {side} by {these}"
  - "{those}[,|] [flanked by|next to|beside|with] {these} [on|to|off to|over on] {its} {other_way}"
  - "{those} [with|and|,] {these} [somewhere|just|over|a bit|off|sitting] [off to|over to|to|on] {its} {other_way}"
  - "{those}[,| and|, and] [then|further|over|off] [to the|on the|to {its}] {side} [of it|of that|], {these}"
its: ["[its|its|its|his|her|their]"]
comes: [is, there is, there is, "[there's|we see|you can see|I see|we have|one finds|there sits|you have|there are|are|we find|you get]", "[sits|stands|lies|appears|comes|waits|rests]", ":", ","]
other_way: ["{side}", "{side}", "{side} [side|hand side]"]
across_clause:
  - "{these} {stands} {side_of} {those}"
  - "{these} {stands} {side_of} {those}"
  - "{these} {stands} {side_of} {those}"
  - "{side_of} {those} {comes} {these}"
  - "{side_of} {those} {comes} {these}"
  - "{side_of} {those} {comes} {these}"
  - "[just|directly|somewhere|over|a little|go|glance|move|right there] {side_of} {those} [{comes}|and {comes}] {these}"
  - "{those} [has|has got|keeps|have] {these} {standing} [to|on|at] {its} {other_way}"
  - "[there is|there's|here is] {across_turned}"
  - "{these} {stands} [on|to|at] {those}'s {other_way}"
  - "[on|to|at] {those}'s {other_way} {comes} {these}"
  - "{these} is on the {side}[,| and| while| whereas|, but] {those} [is|] on the {other}"
  - "{those} is on the {other}[,| and| while| whereas|, but] {these} [is|] on the {side}"
  - "[on the|to the|at|] {side}[| is|:|,] {these}[,| and|;] [on the|to the|at|] {other}[| is|:|,] {those}"
  - "[on the|to the|at|] {other}[| is|:|,] {those}[,| and|;] [on the|to the|at|] {side}[| is|:|,] {these}"
  - "[compared to|compared with|relative to|seen from|next to|beside|starting from|from] {those}, {these} {stands} [on the|to the|further|more to the] {side}"
  - "{these} {stands} [on the|to the|] {side} [relative to|compared to|with respect to|in relation to] {those}"
  - "[from|going|reading] {side} to {other}[:|,] {these}[,| and|, then| and then| followed by] {those}"
  - "{these} and {those}, [|with] the [first|former] [on the|to the] {side}"
  - "{those} and {these}, [|with] the [second|latter] [on the|to the] {side}"
  - "{these} {stands} {side_of} {those}"
  - "[look|go|check|head|scan|if you look|when you look|looking] [|just|over] {side_of} {those}[,| and] [you'll see|you will find|there's|you should see|there is|you find] {these}"
  - "[find|start at|start from|spot|take] {those}[,| and|, then] [look|go|move] [to {its}|to the|] {side}[:|, and there is| for| to find| to see] {these}"
  - "{those} [should have|must have|needs|has|comes with] {these} [somewhere|just|over|] [off to|to|on] {its} {other_way}"
  - "[what's|what is|the thing] {side_of} {those} [is|should be] {these}"
  - "[beside|next to|near|by] {those}, [on|over on|to] {its} {other_way}, {comes} {these}"
  - "{these} [comes|is] first [from the {side}|going from {side} to {other}][,| and|, and] [then|after that|next is] {those}"
# `side` is one of the words under `higher` or `lower`.
higher: [above, above, above, above, "over {more}", higher than, "[higher up than|further up than|up above|high above|overhead of|north of|up from|upward of]"]
lower: [below, below, below, below, "[under|under|beneath|underneath] {more}", lower than, "[lower down than|further down than|down below|far below|south of|down from|downward of]"]
upright_claim:
  - "{these} {standing} {side} {those}"
  - "{these} {standing} {side} {those}"
  - "{these} {standing} {side} {those}"
  - "{those} [with|that has|and|having|,] {these} {standing} {side} [it|it|them|that|him|her]"
  - "{those}[,| and|, and| with|;] {side} [it|that|them|which][|,| is] {these}"
  - "{these} [at the|on the|near the|] {end}[,| and| with] {those} [at the|on the|near the|] {other_end}"
  - "{those} [at the|on the|near the|] {other_end}[,| and| with] {these} [at the|on the|near the|] {end}"
upright_clause:
  - "{these} {stands} {side} {those}"
  - "{these} {stands} {side} {those} [|{in_photo}]"
  - "{side} {those} {comes} {these}"
  - "[just|directly|somewhere|glance|] {side} {those} [{comes}|and {comes}] {these}"
  - "[there is|there's] {those}[,| and|, and] {side} it [|is|there is] {these}"
  - "{those} has {these} {side} it"
  - "{these} is [{height}|nearer the {end}|closer to the {end}] [|in {frame}] than {those}"
  - "[look|go|check|if you look] {side} {those}[,| and] [you'll see|there's|you should see] {these}"
near: [next to, near, beside, close to, by, "[alongside|right next to|adjacent to|at the side of|touching]"]
# Boxes do not show these, so they leave both things merely present.
link: ["{near}", "[on|in|at|on|in|on top of|behind|in front of|inside|inside of|outside|around|across|against|into|from|far from|between|off]", "[holding|riding|wearing|carrying|eating|using|watching|playing with|sitting on|lying on|standing in|looking at|pulling|chasing|made of|covered in|filled with|left on|left in|right by|right next to|right in front of]"]

# A part of the photo.
at_left: &at_side
  - "on the {side}"
  - "on the {side}"
  - "on the {side}"
  - "[to|at|in|towards|toward|over on|off to|over to|along|near|way to|out to] the {side}"
  - "[on|at|in|to|within|towards] the {side} [side|half|part|hand side|edge|portion|section|area|third] [|of {frame}]"
  - "[on|at|to] the [|far|very] {side} of {frame}"
  - "[on|at|] {side} [|side]"
  - "[{side} of center|{side} of the middle|on the {side}-hand side|on my {side}|on the viewer's {side}|at frame {side}|({side})|, {side} side]"
  - "on the {side}"
  - "[over|somewhere|off|away|well|mostly|tucked|pushed|set] [on|to|toward|towards|in] the {side} [|side|half|hand side] [|of {frame}]"
  - "[occupying|taking up|filling|hugging|keeping to|sticking to|favouring] the {side} [|side|half|part|edge] [|of {frame}]"
  - "[in|on|at] [the {photo}'s|{frame}'s] {side} [|side|half]"
  - "[{side} in {frame}|{side} of frame|camera {side}|screen {side}|{side}-aligned|{side}-hand side|off-center to the {side}|on the {side} as you look at it|, {side} half]"
at_right: *at_side
at_top: &at_end
  - "[at|on|near|towards|in] the {side} [|of {frame}]"
  - "[at|on|near|towards|in] the {side} [|of {frame}]"
  - "in the [{half}|{side}] [half|part|portion|section|area] [|of {frame}]"
  - "[at|on|] {side}"
  - "[{way} {low}|{low} {way}|{height} {way}] [|in {frame}]"
at_bottom: *at_end
at_middle: ["in the [middle|center|centre] [|of {frame}]", "[at the|in|at|] [middle|center|centre]", "[centered|centred|dead center|mid frame]"]
at_corner: ["[in|at|on] the [{end}|{half}] {side} [|corner] [|of {frame}]", "[{end}|{half}] {side} [|corner]", "{side} {end} [|corner]"]
spot_claim:
  - "{these} {standing} {spot}"
  - "{these} {standing} {spot}"
  - "{these} {standing} {spot}"
  - "{spot}[,|:|] {these}"
  - "{these} {standing} {spot}"
  - "[{word} {these}|{these} {word}]"
  - "{these} {standing} {spot}"
  - "{word} [side|half|of frame|of {frame}][:|,| -] {these}"
spot_clause:
  - "{these} {stands} {spot}"
  - "{these} {stands} {spot}"
  - "{spot}[|,] {comes} {these}"
  - "the {word} [side|half|part] [|of {frame}] {shows} {these}"
  - "{these} {stands} {spot}"
  - "[look|check|glance|if you look] {spot}[,| and] [you'll see|there's|you should find|for|to find] {these}"
  - "[the|] {word} [|side|half] [|of {frame}] is [where|the place where] {these} {stands}"
  - "the {word} [side|half|part] [|of {frame}] [should have|must show|needs|is taken up by|is occupied by|belongs to] {these}"
  - "{these} [should|must|has to|needs to] [be|sit|appear] {spot}"
clear_claim: ["{absent} {spot}", "{spot}[,|:|] {absent}"]

larger: [bigger, larger]
smaller: [smaller, tinier]
large: [big, large, huge, "[giant|close-up]"]
small: [small, tiny, little, "[distant|faraway]"]
coloured: ["{colour} {a}", "{colour} {a}", "{colour}[-| ][colored|coloured] {a}", "{a} [in|that is|painted] {colour}"]
dressed: ["{a} [in|wearing|dressed in] {colour}", "{a} [in|wearing|with] [a|the|] {colour} [shirt|top|outfit]", "{a} in {colour} clothes"]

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
  - "[is there|is there|do you see] any {a} [|{in_photo}]"
  - "[any|are|are any] {plural} [visible|here|{in_photo}]"
ask_plainly: ["{ask_presence}", "{ask_presence}", "{ask_count}", "[is there|do you see|can you find|can you spot|is that|is this|could there be] a {a} [|{in_photo}]"]
ask_anyone: ["is {a} [there|here|around|visible|present|{in_photo}]", "[is there|do you see|can you see|can you spot] {a} [|{in_photo}]"]
# Such a sign is there, though its name begins with "no".
forbidden: [parking, entry, smoking, turn, u turn, swimming, trespassing, stopping, left turn, right turn, exit, fishing, dogs]
ask_side: ["[which|what] side [|of {frame}] is the {a} [on|]", "on [which|what] side is the {a}", "is the {a} on the [left or right|left or the right|right or left]"]
ask_relation: ["is the {a} {side} the {b}", "is there a {a} {side} [a|the] {b}"]
ask_neighbour: ["what is [|there|that] {side} the {b}", "[what|which] [object|thing] is {side} the {b}"]
ask_spot: ["what is [|there|that] {spot}", "[what|which] [object|thing] is {spot}"]
ask_larger: ["is the {a} {side} than the {b}"]
ask_colour: ["what [color|colour] is [the|this|that] {a}", "what is the [color|colour] of the {a}"]
ask_clothes: ["what [color|colour] is the {a} wearing", "what [color|colour] is the {a}'s [shirt|top|outfit]"]
ask_scene: ["where [is this|was this taken|was this photo taken|is this scene]", "what [kind of place|place|setting] is this"]
