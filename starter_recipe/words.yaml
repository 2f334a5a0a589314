# Words that name a detector's class without being its synonyms, so that the starter binds them too.
narrower:
  person: [man/men, woman/women, child/children, boy, girl, baby, toddler, teenager, teen, adult, male, female, player, skier,
    snowboarder, surfer, skateboarder, skater, rider, cyclist, biker, bicyclist, motorcyclist, batter, catcher, pitcher,
    umpire, hitter, goalie, athlete, jockey, chef, cook, worker, officer, cop, policeman/policemen, soldier, student,
    passenger, pedestrian, tourist, spectator, customer, shopper, driver, friend, mom, mother, dad, father, grandma, grandpa,
    bride, groom, blonde, blond, brunette, businessman/businessmen, fellow, gal, bro, chick, infant, someone/people,
    somebody/people, anyone/people, nobody/folks, youngster, lad, son, daughter, waiter, coach, referee, ump, cowboy]
  bicycle: [cycle, mountain bike]
  car: [suv, sedan, taxi, cab, van, minivan, jeep, hatchback, limo]
  motorcycle: [scooter, moped, bike, cycle, dirt bike, motor bike, motor cycle]
  airplane: [jet, airliner, jetliner, biplane, air plane]
  bus: [minibus, double decker, school bus]
  train: [locomotive, tram, trolley, streetcar]
  truck: [pickup, pickup truck, van, firetruck, fire truck, semi, trailer]
  boat: [ship, sailboat, canoe, kayak, yacht, ferry, vessel, raft]
  traffic light: [stop light, street signal]
  bird: [duck, pigeon, seagull, gull, parrot, goose/geese, swan, owl, hen, eagle, ostrich, penguin]
  cat: [kitten, feline]
  dog: [puppy, pup, canine, hound, poodle, terrier, pug, doggie]
  horse: [pony, foal, stallion, mare]
  sheep: [lamb, ram, goat, ewe]
  cow: [bull, calf/calves, cattle/cattle, ox/oxen]
  bear: [cub, grizzly, polar bear, panda]
  backpack: [bag, back pack, knapsack]
  umbrella: [parasol]
  handbag: [tote]
  suitcase: [luggage/luggage, baggage/baggage, bag, suit case]
  frisbee: [disc, flying disc]
  snowboard: [board, snow board]
  skateboard: [board, skate board]
  surfboard: [board, surf board]
  sports ball: [tennis ball, soccer ball, football]
  bottle: [jar, water bottle, wine bottle, jug]
  wine glass: [goblet, drink]
  cup: [glass, drink, coffee cup, teacup, coffee, beer]
  bowl: [dish, container]
  sandwich: [burger, hamburger, sub, panini]
  orange: [tangerine]
  hot dog: [sausage]
  pizza: [slice, pie]
  donut: [pastry, bagel]
  cake: [cupcake, dessert, pastry, muffin]
  chair: [seat, stool, armchair, recliner]
  couch: [loveseat, futon]
  bed: [mattress, bunk]
  dining table: [dinner table]
  toilet: [urinal, commode]
  tv: [monitor, display, computer]
  laptop: [computer, macbook, lap top, screen]
  remote: [controller, wiimote]
  cell phone: [smartphone, iphone, mobile, telephone]
  sink: [basin]
  refrigerator: [freezer]
  book: [novel, magazine]
  vase: [pot, urn]
  teddy bear: [bear, stuffed animal, toy, plush, doll]
  toothbrush: [tooth brush]
# Words for several classes at once.
broader:
  animal: [bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe]
  pet: [cat, dog]
  vehicle: [car, motorcycle, bus, truck]
  fruit: [banana, apple, orange]
  vegetable: [broccoli, carrot]
  veggie: [broccoli, carrot]
  food: [banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake]
  utensil: [fork, knife, spoon]
  appliance: [microwave, oven, toaster, refrigerator]

# Descriptions for referring phrases. The dual encoder judges these, so the starter learns only that they are ones.
garments: [shirt, shirt, shirt, t-shirt, top, jacket, coat, hoodie, sweater, dress, skirt, pants, jeans, shorts, suit, vest,
  jersey, uniform, hat, cap, helmet, scarf, hair, sleeve, apron, tank top, blouse, boots, gloves]
features: [glasses, sunglasses, a beard, a hat, no hat, long hair, short hair, a ponytail, stripes, a logo, arms crossed,
  hands up, back to us, head down, a number, writing on it, spots, a lid, flowers, a handle, holes, a label, sprinkles]
qualities: [dark, light, darker, lighter, darkest, bright, striped, plaid, spotted, checkered, old, young, older, younger,
  bald, blurry, empty, open, closed, round, square, wooden, metal, leather, plastic, shiny, fat, skinny, thin, long, plain,
  silver, gold, tan, beige, grey, navy, standing, sitting, smiling, sleeping, eating, running, broken, clear, fluffy, chocolate]
contacts: [with, holding, on, riding, near, by, at, touching, carrying, using, sitting on, beside, behind, in front of, in]
prepositions: [in, on, at, under, over, above, below, behind, beside, near, inside, outside, into, onto, through, across, up,
  down, past, towards, around, along, against, from, to, by, between, beneath, off, with, without]
